"""What goes to a model server and what comes back, in a form that fits all of them."""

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
    refusal: str = ""
    streamed: bool = False
    ambiguous: bool = False  # The stream leaves open what the model said.

    @property
    def flaw(self) -> str | None:
        """Why this is neither an answer nor a call, even if it parses. The model is told."""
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
    """The text without reasoning, up to the first stop string, and whether there was one.

    TGI keeps a stop string, and runs past one that ends inside a token.
    """
    text = without_reasoning(text)
    end = min((index for string in stop if (index := text.find(string)) >= 0), default=None)
    return text[:end].strip(), end is not None
