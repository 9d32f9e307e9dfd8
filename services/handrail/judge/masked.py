"""People copy values as they were shown. The stars of a mask must never reach a tool."""

from handrail.api.messages import Refusal
from handrail.core.masking import MASKED, STARS, Mask
from handrail.core.model.state import TaskState
from handrail.util.json import Json, JsonObject


def restored(task: TaskState, given: JsonObject, present: JsonObject) -> JsonObject:
    """What is given just as it was shown keeps its present value. Raises Refusal."""
    if not (mask := Mask.of(task)):
        return given

    def restore(new: Json, old: Json, shown: Json, path: tuple[str, ...]) -> Json:
        if new == shown != old:
            return old
        if isinstance(new, dict):
            old, shown = (old, shown) if isinstance(shown, dict) else ({}, {})
            if any(MASKED.match(key) and key not in old for key in new):
                raise Refusal("invalid", f"{'.'.join(path)}: this has a masked key; give it whole")
            return {k: restore(v, old.get(k), shown.get(k), (*path, k)) for k, v in new.items()}
        if isinstance(new, list):
            # Items may have moved, so only one that is whole and in its place is known again.
            places = range(len(shown) if isinstance(shown, list) and len(new) >= len(shown) else 0)
            return [
                old[n]
                if n in places and item in (shown[n], old[n])
                else restore(item, None, None, (*path, str(n)))
                for n, item in enumerate(new)
            ]
        if isinstance(new, str) and STARS in new and new != old:
            is_secret = shown != old or any(map(mask.is_field, path))
            if is_secret or MASKED.fullmatch(new):
                raise Refusal("invalid", f"{'.'.join(path)}: this is masked; give the whole value")
        return new

    return dict(restore(given, present, mask.hide(present, payload=True), ()))


def require_unmasked(task: TaskState, name: str, value: Json) -> None:
    restored(task, {name: value}, {})
