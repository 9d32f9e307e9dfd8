"""Reads the parts of a reply that only TGI sends.

These functions are applied to the replies of every kind of server, because TGI can also be
configured as `kind: openai`.
"""

from collections.abc import Mapping

import msgspec
from msgspec import Struct

from handrail.llm.json_recovery import extract_json
from handrail.llm.wire import Completion
from handrail.util.json import Json, JsonObject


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


def add_generated(completion: Completion, payload: Json) -> None:
    """Adds a reply of `/generate`, or an event of `/generate_stream`, to the completion.

    Raises ValueError if the payload is neither.
    """
    generated = msgspec.convert(payload, _Generated)
    if generated.generated_text is not None:
        completion.text = generated.generated_text
        completion.record_finish_reason("stop")
    elif generated.token and not generated.token.special:
        completion.text += generated.token.text
    if details := generated.details:
        completion.record_finish_reason(details.finish_reason)
        completion.prompt_tokens = details.input_length
        completion.completion_tokens = details.generated_tokens


def add_prompt_tokens(completion: Completion, headers: Mapping[str, str]) -> None:
    """Sets the completion's prompt tokens from TGI's header, if the reply has that header."""
    count = headers.get("x-prompt-tokens", "")
    if count.isdecimal() and len(count) < 10:
        completion.prompt_tokens = int(count)


def unwrap_call(call: JsonObject) -> JsonObject:
    """Converts a call that TGI before 3.2 has streamed. Returns any other call unchanged.

    Such a call has no name. Its arguments are `{"function": {"_name": ..., ...}}`, followed by the
    model's end token.
    """
    if not call.get("name") and isinstance(arguments := call.get("arguments"), str):
        match extract_json(arguments):
            case {"function": {"_name": name, **rest}}:
                return {"name": name, "arguments": rest}
    return call
