"""Tells whether a tool's new JSON Schema is at least as strict as its old one.

The test is cautious: a change that it does not understand does not count as narrowing.
"""

from handrail.util.json import Json, JsonObject, encode

_BOUNDS = {
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("minLength", "maxLength", "minItems", "maxItems"),
}
# Adding one of these keywords never lets more values through.
_SAFE_TO_ADD = {"description", "enum", "const", "pattern", "format", *_BOUNDS}


def only_narrows_schema(old: JsonObject, new: JsonObject) -> bool:
    """Returns True if the arguments are the same, and each keeps at least its old constraints."""
    old_arguments = old.get("properties", {})
    new_arguments = new.get("properties", {})
    compared_separately = {"properties": None, "required": None}
    return (
        old_arguments.keys() == new_arguments.keys()
        and set(old.get("required", ())) <= set(new.get("required", ()))
        and _narrows(old | compared_separately, new | compared_separately)
        and all(_narrows(old_arguments[name], new_arguments[name]) for name in old_arguments)
    )


def _narrows(old: JsonObject | bool, new: JsonObject | bool) -> bool:
    if isinstance(old, bool) or isinstance(new, bool):
        return old == new
    keeps_constraints = all(
        keyword in new and _is_as_strict(keyword, old[keyword], new[keyword])
        for keyword in old.keys() - {"description"}
    )
    return keeps_constraints and new.keys() - old.keys() <= _SAFE_TO_ADD


def _is_as_strict(keyword: str, old: Json, new: Json) -> bool:
    if keyword == "enum" and isinstance(new, list):
        return set(map(encode, new)) <= set(map(encode, old))
    if keyword in _BOUNDS and {type(old), type(new)} <= {int, float}:
        return bool(new <= old if "max" in keyword.lower() else new >= old)
    return bool(new == old)
