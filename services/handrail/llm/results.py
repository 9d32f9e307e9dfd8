"""How a call's result reads to a model. The whole of it stays in the journal."""

from handrail.core.drivers.builtins import READ_RESULT
from handrail.core.model.flow import Tool
from handrail.core.model.state import Call
from handrail.util.json import Json, as_text

_ADVICE = {
    "invalid_arguments": "It was not run. Correct the call and try again.",
    "tool_failed": "Calling it again the same way will not help.",
    "forbidden": "It was not run, and is not allowed.",
    "guard": "It was not run, and must not be forced.",
    "rejected": "It was not run. Do not ask for it again.",
    "unanswered": "Asking again will not help.",
}


def tell(call: Call, tool: Tool | None, label: str) -> tuple[str, bool]:
    """The text, and whether it was cut."""
    text, cut = _result(call, tool, label)
    lines = [text, call.note]
    if call.edit and call.edit.params:
        lines.append(
            f"A person ({call.edit.by}) changed this call's arguments to "
            f"{as_text(call.edit.params)}. Their version stands; do not go back to yours."
        )
    return "\n".join(filter(None, lines)), cut


def _result(call: Call, tool: Tool | None, label: str) -> tuple[str | None, bool]:
    if call.phase == "failed" or tool is None:
        return f"Error: {call.error}\n{_ADVICE[call.cause or 'tool_failed']}", False
    value = call.value if call.cleaned is None else call.cleaned
    if value in (None, "", []):
        nothing = "Done." if call.wrote else "Nothing was found."
        return None if call.phase == "skipped" else nothing, False
    if tool.builtin:
        return as_text(value), False
    fewer = _fewer_items(value, tool.max_items)
    text = as_text(fewer)
    if fewer is value and len(text) <= tool.max_chars:
        return text, False
    offset = tool.max_chars if fewer is value and not call.cleaned else 0
    note = (
        f"[Cut: the whole has {len(as_text(call.value))} characters. If you need more, "
        f'call {READ_RESULT} with result "{label}" and offset {offset}.]'
    )
    return f"{text[: tool.max_chars]}\n{note}", True


def _fewer_items(value: Json, limit: int, outermost: bool = True) -> Json:
    """The same object, unless it is a long list or directly holds one."""
    if isinstance(value, list) and len(value) > limit:
        return [*value[:limit], f"… {len(value) - limit} more of {len(value)}"]
    if outermost and isinstance(value, dict):
        fewer = {key: _fewer_items(item, limit, False) for key, item in value.items()}
        return value if all(fewer[key] is item for key, item in value.items()) else fewer
    return value
