"""Defines prompts and completions, in a form that is the same for every model server."""

from collections.abc import Sequence
from functools import cached_property
from typing import TypeGuard

import msgspec
from msgspec import Struct

from handrail.llm.finish import meaning
from handrail.llm.reasoning import without_reasoning
from handrail.util.json import Json, JsonObject, encode
from handrail.util.text import shorten
from handrail.util.time import Millis

MAX_TOKEN_COUNT = 10**9


def is_context_size(value: Json) -> TypeGuard[int]:
    """Returns True if a value from a server is a plausible size of a context window."""
    return type(value) is int and 16 <= value <= MAX_TOKEN_COUNT


class Constraints(Struct, frozen=True, dict=True):
    """Holds what a request has besides messages: native tools, a reply schema and stop strings."""

    tools: Sequence[JsonObject] = ()
    schema: JsonObject | None = None
    stop: Sequence[str] = ()

    @cached_property
    def encoded_tools(self) -> msgspec.Raw:
        return msgspec.Raw(encode(self.tools))


class Prompt(Struct, frozen=True):
    """Holds a prompt that is ready to send: its encoded messages and its constraints."""

    messages: bytes  # A JSON array.
    constraints: Constraints = Constraints()

    @property
    def size(self) -> int:
        """Returns the size in bytes, which is an upper bound on the number of tokens."""
        return len(self.messages) + len(self.constraints.encoded_tools)


class Completion(Struct):
    """Holds a model's raw reply: a whole one, or the sum of a stream's events."""

    text: str = ""
    calls: list[JsonObject] = []
    finish: str | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    took: Millis = 0
    refusal: str = ""
    streamed: bool = False
    ambiguous: bool = False  # The stream's events do not show for certain what the model said.

    def record_finish_reason(self, reason: str | None) -> None:
        """Sets `finish`, unless it already holds a reason that makes the reply unusable.

        A gateway may send a `stop` of its own after the vendor's `length`, for example.
        """
        is_given = reason not in (None, "", "null")  # Servers write "unfinished" in all three ways.
        if is_given and (not self.finish or meaning(self.finish) in ("done", "calls")):
            self.finish = reason

    @property
    def problem(self) -> str | None:
        """Returns why the reply is unusable even if it parses, or None. The model is shown this."""
        if self.refusal:
            return f"it was a refusal: {shorten(self.refusal)}"
        reason = f"finish reason {self.finish!r}"
        match meaning(self.finish or "stop"):
            case "limit":
                return f"it was cut off at the token limit, max_tokens ({reason}); be brief"
            case "withheld" | "broken":
                return f"the server stopped it ({reason})"
            case "calls" if not self.calls:
                return f"the server found no tool call in it, though one was begun ({reason})"
        return "its stream could not be put together" if self.ambiguous else None


def tidy(text: str, stop: Sequence[str]) -> tuple[str, bool]:
    """Removes reasoning from the text, and cuts it at the first stop string.

    Returns the text, and whether it had a stop string. The cut is needed because some servers leave
    the stop string in, and keep generating past one that ends inside a token.
    """
    text = without_reasoning(text)
    end = min((index for string in stop if (index := text.find(string)) >= 0), default=None)
    return text[:end].strip(), end is not None
