"""Keeps masked values such as `****1111`, which people copy from a screen, away from tools."""

from handrail.api.messages import Refusal
from handrail.core.masking import MASKED, STARS, Mask
from handrail.core.model.state import TaskState
from handrail.util.json import Json, JsonObject


def restore_masked(task: TaskState, given: JsonObject, current: JsonObject) -> JsonObject:
    """Returns `given`, with the real value in place of each one that was copied in masked form.

    A value is restored if it equals the masked form of the value at the same path in `current`.
    Raises Refusal for any other masked value.
    """
    if not (mask := Mask.of(task)):
        return given

    def restore(new: Json, real: Json, masked: Json, path: tuple[str, ...]) -> Json:
        if new == masked and masked != real:
            return real
        if isinstance(new, dict):
            if not isinstance(masked, dict):
                real, masked = {}, {}
            if any(MASKED.match(key) and key not in real for key in new):
                raise Refusal(
                    "invalid",
                    f"{'.'.join(path)}: a key in this object is masked; give the real key",
                )
            return {k: restore(v, real.get(k), masked.get(k), (*path, k)) for k, v in new.items()}
        if isinstance(new, list):
            # Items may have moved, so an item is restored only if it is unchanged, at the same
            # index, and in a list that has not become shorter.
            comparable = len(masked) if isinstance(masked, list) and len(new) >= len(masked) else 0
            return [
                real[n]
                if n < comparable and item in (masked[n], real[n])
                else restore(item, None, None, (*path, str(n)))
                for n, item in enumerate(new)
            ]
        if isinstance(new, str) and STARS in new and new != real:
            is_sensitive = masked != real or any(map(mask.is_field, path))
            if is_sensitive or MASKED.fullmatch(new):
                raise Refusal(
                    "invalid", f"{'.'.join(path)}: this value is masked; give the real value"
                )
        return new

    return dict(restore(given, current, mask.hide(current, payload=True), ()))


def require_unmasked(task: TaskState, name: str, value: Json) -> None:
    """Raises Refusal if the value, given for the field `name`, is or contains a masked value."""
    restore_masked(task, {name: value}, {})
