"""Decides how much of an error or a value goes into a span. Either can quote task content."""

import os
import re

from handrail.core.masking import Mask
from handrail.core.model.state import TaskState
from handrail.telemetry.spans import Span
from handrail.util.json import Json, as_text
from handrail.util.text import shorten

LONGEST = 8000  # The most characters of one error or value that a span holds.

_CAPTURE_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"

# For each `error.type`, how Handrail's own error messages begin. A span may always hold the matched
# prefix. The rest of a message comes from a tool or a model, and may quote task content.
_OWN_ERROR_PREFIXES = {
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
# A message may start with the name of the tool or model that failed.
_SUBJECT = r"(?:(?:model )?[\w-]+: )?"
_PATTERNS = {
    name: re.compile(f"{_SUBJECT}({words})") for name, words in _OWN_ERROR_PREFIXES.items()
}


def fail(span: Span, task: TaskState, error: str, error_type: str, fallback_message: str) -> None:
    """Marks a span as failed, using only the part of `error` that Handrail wrote.

    If `error` matches none of `_OWN_ERROR_PREFIXES`, the span gets `error_type` and
    `fallback_message`. If `shows_text` allows it, the span gets the whole of `error`.
    """
    earlier_failure = f"{span.failure}: " if span.failure else ""
    for name, pattern in _PATTERNS.items():
        if match := pattern.match(error):
            span.fail(match.groupdict().get("status") or name, match[1])
    span.fail(error_type, fallback_message)  # This does nothing if a prefix matched.
    if shows_text(task):
        span.failure = shorten(earlier_failure + error, LONGEST) or span.failure


def shows_text(task: TaskState) -> bool:
    """Returns True if spans may hold the task's free text, such as prompts and errors.

    They never may if the task has sensitive fields, because a sensitive value in free text cannot
    be recognised until a later step puts it in a field.
    """
    return _capture_is_on() and not task.accepted.sensitive


def capture(span: Span, task: TaskState, values: dict[str, Json]) -> None:
    """Adds values to a span if content capture is on. Each is masked first, and then shortened."""
    if _capture_is_on():
        for name, value in values.items():
            if value is not None:
                masked = Mask.of(task).hide_as("result", value)
                span.attributes[name] = shorten(as_text(masked), LONGEST)


def _capture_is_on() -> bool:
    mode = os.environ.get(_CAPTURE_VARIABLE, "").strip().lower()
    return mode in ("true", "span_only", "span_and_event")
