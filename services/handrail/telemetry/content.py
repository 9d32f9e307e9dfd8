"""What a span may say of an error or a value. Either can quote what the task is about."""

import os
import re

from handrail.core.masking import Mask
from handrail.core.model.state import TaskState
from handrail.telemetry.spans import Span
from handrail.util.json import Json, as_text
from handrail.util.text import shorten

LONGEST = 8000

_CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"

# Handrail's own wording, up to where someone else's begins, by the `error.type` that it means.
_OWN_WORDS = {
    "http": r"HTTP (?P<status>\d{3})\b",
    "unreachable": r"cannot connect to [\w.:-]+:\d+|its MCP server is unavailable",
    "timeout": r"no (reply|result) within [\d.]+ s|its deadline passed before it could be sent",
    "connection_broke": r"the connection (to its MCP server )?broke"
    r"|the reply ended before it was finished",
    "mcp_error": r"MCP error -?\d+|its MCP server has no tool",
    "worker_lost": r"its process (died|was lost)",
    "bad_reply": r"its reply cannot be read|its result cannot be recorded"
    r"|the reply is over \d+ bytes",
    "too_long": r"the prompt has \d+ tokens, and \d+ fit"
    r"|the instructions, tools and input alone are too long",
    "bad_template": r"the instructions of [\w-]+: its template failed",
    "breaker_open": r"its breaker is open",
    "budget_spent": r"the tenant's budget of (tokens|cost) is spent",
    "forbidden": r"this tenant (or role may no longer use it|has no (settings|secrets)\.[\w-]+)"
    r"|it needs (a signed-in user|the task's [\w.-]+)"
    r"|its arguments hold a word that is not allowed",
    "invalid_arguments": r"'\w+' is a required property$",
    "bad_answer": r"it was (empty|cut off at the token limit)|it must be JSON|there is no tool\b"
    r"|the call in it was malformed|no more tools may be called|that is too many calls",
}
_SUBJECT = r"(?:(?:model )?[\w-]+: )?"
_PATTERNS = {name: re.compile(f"{_SUBJECT}({words})") for name, words in _OWN_WORDS.items()}


def fail(span: Span, task: TaskState, error: str, error_type: str, otherwise: str) -> None:
    """`error_type` and `otherwise` are for an error that does not begin in Handrail's words."""
    known = f"{span.failure}: " if span.failure else ""
    for name, pattern in _PATTERNS.items():
        if found := pattern.match(error):
            span.fail(found.groupdict().get("status") or name, found[1])
    span.fail(error_type, otherwise)
    if shows_text(task):
        span.failure = shorten(known + error, LONGEST) or span.failure


def shows_text(task: TaskState) -> bool:
    """A sensitive value in free text is not known as such until a later step puts it in a field."""
    return _captures() and not task.accepted.sensitive


def capture(span: Span, task: TaskState, values: dict[str, Json]) -> None:
    """Add values to a span. They are masked before they are cut."""
    if _captures():
        for name, value in values.items():
            if value is not None:
                shown = Mask.of(task).hide_as("result", value)
                span.attributes[name] = shorten(as_text(shown), LONGEST)


def _captures() -> bool:
    return os.environ.get(_CAPTURE, "").strip().lower() in ("true", "span_only", "span_and_event")
