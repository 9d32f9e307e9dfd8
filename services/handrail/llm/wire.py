"""What goes to a model server and what comes back, in a form that fits all of them."""

from collections.abc import Sequence
from functools import cached_property

import msgspec
from msgspec import Struct

from handrail.core.values import Json, JsonObject, Millis, encode


class Constraints(Struct, frozen=True, dict=True):
    tools: Sequence[JsonObject] = ()
    schema: JsonObject | None = None
    stop: Sequence[str] = ()

    @cached_property
    def encoded_tools(self) -> msgspec.Raw:
        return msgspec.Raw(encode(self.tools))


class Prompt(Struct, frozen=True):
    messages: bytes  # A JSON array.
    constraints: Constraints = Constraints()

    @property
    def size(self) -> int:
        """In bytes, and so never less than its tokens."""
        return len(self.messages) + len(self.constraints.encoded_tools)


class Completion(Struct):
    """A whole reply, or a stream's pieces added up."""

    text: str = ""
    calls: list[JsonObject] = []
    finish: str | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    took: Millis = 0

    @property
    def cut_off(self) -> bool:
        return self.finish in ("length", "model_length", "max_tokens", "content_filter")


class _Call(Struct):
    function: JsonObject = {}
    index: int | None = None


class _Message(Struct):
    content: str | None = None
    tool_calls: list[_Call] | _Call | None = None  # TGI before 3.2 streams one with no list.


class _Choice(Struct):
    message: _Message | None = None
    delta: _Message | None = None
    finish_reason: str | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Chat(Struct):
    choices: list[_Choice]
    usage: _Usage | None = None


class _Token(Struct):
    text: str
    special: bool = False


class _Details(Struct):
    finish_reason: str
    generated_tokens: int = 0
    input_length: int = 0


class _Generated(Struct):
    generated_text: str | None
    token: _Token | None = None
    details: _Details | None = None


def absorb(completion: Completion, piece: Json) -> None:
    """Add a reply, or one event of a stream. Raises ValueError if it is neither."""
    if isinstance(piece, dict) and "choices" not in piece:
        _absorb_generated(completion, msgspec.convert(piece, _Generated))
        return
    chat = msgspec.convert(piece, _Chat)
    if chat.usage:
        completion.prompt_tokens = chat.usage.prompt_tokens or 0
        completion.completion_tokens = chat.usage.completion_tokens or 0
    for choice in chat.choices[:1]:
        said = choice.message or choice.delta or _Message()
        completion.text += said.content or ""
        completion.finish = choice.finish_reason or (
            "stop" if choice.message else completion.finish
        )
        for call in [calls] if isinstance(calls := said.tool_calls or [], _Call) else calls:
            # A stream names a call once, and then sends its arguments in fragments.
            if choice.message or call.function.get("name") or not completion.calls:
                completion.calls.append(call.function)
            else:
                known = call.index is not None and call.index < len(completion.calls)
                begun = completion.calls[call.index or 0 if known else -1]
                begun["arguments"] = (begun.get("arguments") or "") + (
                    call.function.get("arguments") or ""
                )


def _absorb_generated(completion: Completion, piece: _Generated) -> None:
    if piece.generated_text is not None:
        completion.text, completion.finish = piece.generated_text, "stop"
    elif piece.token and not piece.token.special:
        completion.text += piece.token.text
    if details := piece.details:
        completion.finish, completion.prompt_tokens = details.finish_reason, details.input_length
        completion.completion_tokens = details.generated_tokens


def tidy(text: str, stop: Sequence[str]) -> tuple[str, bool]:
    """The text without reasoning, up to the first stop string, and whether there was one.

    TGI keeps a stop string, and runs past one that ends inside a token.
    """
    thought, closed, answer = text.partition("</think>")
    if thought.lstrip().startswith("<think>") or (closed and not thought.startswith("{")):
        text = answer
    end = min((index for string in stop if (index := text.find(string)) >= 0), default=None)
    return text[:end].strip(), end is not None
