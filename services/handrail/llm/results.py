"""Formats a call's result for the model, truncating a long one. The journal keeps it whole."""

from handrail.core.drivers.builtins import READ_RESULT
from handrail.core.model.flow import Tool
from handrail.core.model.state import Call
from handrail.util.json import Json, as_text

_ADVICE_BY_CAUSE = {
    "invalid_arguments": "It was not run. Correct the call and try again.",
    "tool_failed": "Calling it again the same way will not help.",
    "forbidden": "It was not run, and is not allowed.",
    "guard": "It was not run, and must not be forced.",
    "rejected": "It was not run. Do not ask for it again.",
    "unanswered": "Asking again will not help.",
}


def format_call_result(call: Call, tool: Tool | None, label: str) -> tuple[str, bool]:
    """Returns the text that the model sees for a call's result, and whether it was truncated.

    `label` is the name under which the model can ask for the rest of the result.
    """
    text, truncated = _format_value(call, tool, label)
    lines = [text, call.note]
    if call.edit and call.edit.params:
        lines.append(
            f"A person ({call.edit.by}) changed this call's arguments to "
            f"{as_text(call.edit.params)}. Their version stands; do not go back to yours."
        )
    return "\n".join(filter(None, lines)), truncated


def _format_value(call: Call, tool: Tool | None, label: str) -> tuple[str | None, bool]:
    if call.phase == "failed" or tool is None:
        return f"Error: {call.error}\n{_ADVICE_BY_CAUSE[call.cause or 'tool_failed']}", False
    value = call.value if call.cleaned is None else call.cleaned
    if value in (None, "", []):
        if call.phase == "skipped":
            return None, False
        return ("Done." if call.wrote else "Nothing was found."), False
    if tool.builtin:
        return as_text(value), False
    limited = _limit_items(value, tool.max_items)
    text = as_text(limited)
    if limited is value and len(text) <= tool.max_chars:
        return text, False
    # The tool `read_result` pages through the raw result. So the model must start at offset 0 if
    # what it saw was cleaned, or had its lists shortened.
    offset = tool.max_chars if limited is value and not call.cleaned else 0
    note = (
        f"[Cut: the whole has {len(as_text(call.value))} characters. If you need more, "
        f'call {READ_RESULT} with result "{label}" and offset {offset}.]'
    )
    return f"{text[: tool.max_chars]}\n{note}", True


def _limit_items(value: Json, limit: int, outermost: bool = True) -> Json:
    """Shortens a long list, or the long lists directly inside an object.

    Returns the very same object if there is nothing to shorten.
    """
    if isinstance(value, list) and len(value) > limit:
        return [*value[:limit], f"… {len(value) - limit} more of {len(value)}"]
    if outermost and isinstance(value, dict):
        limited = {key: _limit_items(item, limit, False) for key, item in value.items()}
        return value if all(limited[key] is item for key, item in value.items()) else limited
    return value
