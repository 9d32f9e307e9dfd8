"""Sorts what model servers say when they fail by what can be done about it."""

import re
from typing import Literal, TypeAlias

from handrail.util.json import Json, as_text
from handrail.util.text import shorten
from handrail.util.time import Millis

Remedy: TypeAlias = Literal["retry", "wait", "shrink", "be_brief", "none"]

# By text first: an error in a stream has no status, or TGI's 422 whatever its cause.
_BY_TEXT: list[tuple[Remedy, str]] = [
    ("none", r"insufficient_quota"),
    (
        "shrink",
        r"`inputs` tokens \+|`inputs` must have less than|maximum (context|model) length"
        r"|exceed_context_size_error|exceeds the available context|context_length_exceeded"
        r"|prompt is longer than the context",
    ),
    ("be_brief", r"Failed to parse generated text"),
    (
        "wait",
        r"Model is overloaded|server busy, please|Loading model"
        r"|engine is currently busy|prefill token backlog",
    ),
    ("retry", r"Request failed during generation|Incomplete generation"),
    ("none", r"Input validation error|Template error|Tool error"),
]
_BY_STATUS: dict[int, Remedy] = {
    408: "retry",
    413: "shrink",
    424: "retry",
    429: "wait",
    501: "none",
    529: "wait",
}


class ModelError(Exception):
    def __init__(
        self, message: str, remedy: Remedy, retry_after: Millis = 0, busy: bool = False
    ) -> None:
        super().__init__(message)
        self.remedy, self.retry_after = remedy, retry_after
        self.busy = busy or remedy == "wait"  # Fewer requests at a time may help.


def of_reply(status: int, body: str, retry_after: Millis = 0) -> ModelError:
    by_status = _BY_STATUS.get(status, "retry" if status >= 500 or status == 200 else "none")
    remedy = next((remedy for remedy, pattern in _BY_TEXT if re.search(pattern, body)), by_status)
    if remedy == "wait" and status == 400:  # It quotes the request, and would be refused for ever.
        remedy = "none"
    message = shorten(f"HTTP {status} {body.strip()}", 500)
    if "does not support tools" in body or "--enable-auto-tool-choice" in body:
        message += "; set the model's protocol to json or tagged"
    return ModelError(message, remedy, retry_after, busy=status == 503)


def of_event(error: Json, key: str | None = None) -> ModelError:
    """An error under HTTP 200."""
    code = error.get("code") if isinstance(error, dict) else None
    return of_reply(code if isinstance(code, int) else 200, masked(as_text(error), key))


def masked(text: str, key: str | None) -> str:
    """Hides the API key, which a server may quote in its error."""
    return text.replace(key, "***") if key else text
