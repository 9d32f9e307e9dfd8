"""Says in what ways one version of a tool is less safe than another."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, get_args

from handrail.core.model.flow import REQUESTER, Level
from handrail.sdk import Approval, Tool
from handrail.sdk.fields import millis
from handrail.util.json import Json, JsonObject, encode

# Any other setting counts as loosened by every change, unless `_NO_LOOSER` knows better.
_HARMLESS = {
    *("description", "retries", "deadline", "breaker", "cache", "group", "max_chars", "max_items")
}
_HARMLESS_IN_A_READ = {"http", "timeout"}
_BOUNDS = {
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("minLength", "maxLength", "minItems", "maxItems"),
}
_NARROWING = {"description", "enum", "const", "pattern", "format", *_BOUNDS}


def bears_on_safety(tool: Tool, setting: str) -> bool:
    harmless = _HARMLESS | _HARMLESS_IN_A_READ if tool.level == "read" else _HARMLESS
    return setting not in harmless


def loosened(before: Tool, after: Tool) -> Iterator[str]:
    """Names the settings that may be less safe. A changed setting that has no rule is one."""
    for name in (field.name for field in fields(before) if bears_on_safety(before, field.name)):
        old, new = getattr(before, name), getattr(after, name)
        if old != new and not (name in _NO_LOOSER and _NO_LOOSER[name](old, new)):
            yield name


def _approval(old: Approval | None, new: Approval | None) -> bool:
    if new is None:
        return False
    old = old or Approval(via=new.via)
    named = set(new.approvers)
    fewer = (named and named <= set(old.approvers)) if old.approvers else REQUESTER not in named
    if new.on_expiry == "escalate" != old.on_expiry or new.required < old.required or not fewer:
        return False
    free = ("approvers", "required", "expires_in", "remind_before", "on_expiry")
    return replace(new, **{name: getattr(old, name) for name in free}) == old


def _allow(old: Mapping[str, Sequence[str]], new: Mapping[str, Sequence[str]]) -> bool:
    return all(name in new and set(new[name]) <= set(old[name]) for name in old)


def _parameters(old: JsonObject, new: JsonObject) -> bool:
    """The same arguments, each with at least the constraints that it had."""
    before, after = (schema.get("properties", {}) for schema in (old, new))
    apart = {"properties": None, "required": None}
    return (
        before.keys() == after.keys()
        and set(old.get("required", ())) <= set(new.get("required", ()))
        and _narrows(old | apart, new | apart)
        and all(_narrows(before[name], after[name]) for name in before)
    )


def _narrows(old: JsonObject | bool, new: JsonObject | bool) -> bool:
    if isinstance(old, bool) or isinstance(new, bool):
        return old == new
    kept = all(
        key in new and _as_tight(key, old[key], new[key]) for key in old.keys() - {"description"}
    )
    return kept and new.keys() - old.keys() <= _NARROWING


def _as_tight(keyword: str, old: Json, new: Json) -> bool:
    if keyword == "enum" and isinstance(new, list):
        return set(map(encode, new)) <= set(map(encode, old))
    if keyword in _BOUNDS and {type(old), type(new)} <= {int, float}:
        return bool(new <= old if "max" in keyword.lower() else new >= old)
    return bool(new == old)


_NO_LOOSER: dict[str, Callable[[Any, Any], bool]] = {
    "level": lambda old, new: get_args(Level).index(new) > get_args(Level).index(old),
    "approval": _approval,
    "parameters": _parameters,
    "allow": _allow,
    # A write that is given up sooner may be reconciled, and repeated, while it is still landing.
    "timeout": lambda old, new: millis(new) >= millis(old),
    "settles_within": lambda old, new: not new or bool(old and millis(new) >= millis(old)),
    "cost": lambda old, new: new > old,
    "on_unknown": lambda _, new: new == "ask",
    "modifiable": lambda old, new: new is not None and (old is None or set(new) <= set(old)),
    "pin": lambda old, new: old.items() <= new.items(),
    **dict.fromkeys(("idempotent", "repeatable", "notice"), lambda _, new: not new),
    **dict.fromkeys(("final", "needs_requester"), lambda _, new: new),
    **dict.fromkeys(("blocked_words", "sensitive"), lambda old, new: set(old) <= set(new)),
}
