"""What goes to a model server and what comes back, in a form that fits all of them."""

from collections.abc import Sequence
from functools import cached_property
from typing import TypeGuard

import msgspec
from msgspec import Struct

from handrail.core.values import MAX_PAYLOAD_BYTES, Json, JsonObject, Millis, as_text, encode
from handrail.llm.errors import ModelError

MOST_TOKENS = 10**9


def is_size(value: Json) -> TypeGuard[int]:
    """Whether what a server says of its window can be one."""
    return type(value) is int and 16 <= value <= MOST_TOKENS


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
    size: int = 0  # Characters of text and calls.

    @property
    def cut_off(self) -> bool:
        return self.finish in ("length", "model_length", "max_tokens", "content_filter")


class _Call(Struct):
    function: JsonObject | None = None
    index: int | None = None


class _Part(Struct):
    type: str = "text"
    text: str = ""


class _Message(Struct):
    content: str | list[_Part] | None = None
    tool_calls: list[_Call] | _Call | None = None  # TGI before 3.2 streams one with no list.


class _Choice(Struct):
    message: _Message | None = None
    delta: _Message | None = None
    finish_reason: str | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Chat(Struct):
    choices: list[_Choice] | None = None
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
    if isinstance(piece, dict) and "choices" not in piece and "usage" not in piece:
        _absorb_generated(completion, msgspec.convert(piece, _Generated))
        completion.size = len(completion.text)
    else:
        _absorb_chat(completion, msgspec.convert(piece, _Chat))
    if completion.size > MAX_PAYLOAD_BYTES:  # The server heeds no token limit.
        raise ModelError(f"the reply is over {MAX_PAYLOAD_BYTES} characters", "be_brief")


def _absorb_chat(completion: Completion, chat: _Chat) -> None:
    if chat.usage:
        completion.prompt_tokens = chat.usage.prompt_tokens or 0
        completion.completion_tokens = chat.usage.completion_tokens or 0
    for choice in (chat.choices or ())[:1]:
        said = choice.message or choice.delta or _Message()
        if isinstance(text := said.content or "", list):
            text = "".join(part.text for part in text if part.type == "text")
        completion.text += text
        completion.size += len(text)
        completion.finish = choice.finish_reason or (
            "stop" if choice.message else completion.finish
        )
        for call in [calls] if isinstance(calls := said.tool_calls or [], _Call) else calls:
            if call.function:
                _absorb_call(completion, call.function, call.index, whole=bool(choice.message))


def _absorb_call(
    completion: Completion, function: JsonObject, index: int | None, whole: bool
) -> None:
    """A stream names a call once, and then sends its arguments in fragments."""
    calls = completion.calls
    if whole or function.get("name") or not calls:
        calls.append(function)
        completion.size += len(as_text(function))
    elif fragment := as_text(function.get("arguments") or ""):
        begun = calls[index if index is not None and 0 <= index < len(calls) else -1]
        begun["arguments"] = as_text(begun.get("arguments") or "") + fragment
        completion.size += len(fragment)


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
