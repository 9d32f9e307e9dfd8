"""Classifies the errors of model servers by what can be done about them."""

import re
from typing import Literal, TypeAlias

from handrail.util.json import Json, as_text
from handrail.util.text import shorten
from handrail.util.time import Millis

Remedy: TypeAlias = Literal["retry", "wait", "shrink", "be_brief", "none"]
"""What to do about an error.

retry: The server failed. Try again, which counts as one of the agent's retries.
wait: The server is busy. Try again, which does not count as a retry.
shrink: The prompt is too long. Condense it.
be_brief: The reply was too long. Tell the model so.
none: Trying again will not help.
"""

# An error's text is checked before its HTTP status, because an error in a stream has no status or a
# meaningless one.
# Every server's texts are in one table, because any of them may be configured as `kind: openai`.
_REMEDY_BY_TEXT: list[tuple[Remedy, str]] = [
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
_REMEDY_BY_STATUS: dict[int, Remedy] = {
    408: "retry",
    413: "shrink",
    424: "retry",
    429: "wait",
    501: "none",
    529: "wait",
}


class ModelError(Exception):
    """Says that a model request failed, and what the remedy is."""

    def __init__(
        self, message: str, remedy: Remedy, retry_after: Millis = 0, busy: bool = False
    ) -> None:
        super().__init__(message)
        self.remedy = remedy
        self.retry_after = retry_after
        self.busy = busy or remedy == "wait"  # Fewer requests at a time may help.


def from_response(status: int, body: str, retry_after: Millis = 0) -> ModelError:
    """Classifies an error by the text of its body, or else by its HTTP status."""
    default: Remedy = "retry" if status >= 500 or status == 200 else "none"
    by_status = _REMEDY_BY_STATUS.get(status, default)
    remedy = next(
        (remedy for remedy, pattern in _REMEDY_BY_TEXT if re.search(pattern, body)), by_status
    )
    if remedy == "wait" and status == 400:
        # Do not wait: a 400 has a "busy" phrase only if it quotes one from the HTTP request, and
        # that request would be refused every time.
        remedy = "none"
    message = shorten(f"HTTP {status} {body.strip()}", 500)
    if "does not support tools" in body or "--enable-auto-tool-choice" in body:
        message += "; set the model's protocol to json or tagged"
    return ModelError(message, remedy, retry_after, busy=status == 503)


def from_event(error: Json, api_key: str | None = None) -> ModelError:
    """Classifies an error that came under HTTP 200, in a stream's event or a reply's body."""
    code = error.get("code") if isinstance(error, dict) else None
    return from_response(
        code if isinstance(code, int) else 200, hide_api_key(as_text(error), api_key)
    )


def hide_api_key(text: str, api_key: str | None) -> str:
    """Hides the API key, which a server may quote in its error."""
    return text.replace(api_key, "***") if api_key else text
