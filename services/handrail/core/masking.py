"""Hides the values of sensitive fields from people. The journal, tools and models keep them."""

from collections.abc import Collection

from handrail.core.state import TaskState
from handrail.core.values import Json, as_text

# Under these keys of an event or a view, all is users' data.
_PAYLOADS = {"arguments", "result", "state", "updates", "params", "new_params", "data", "intent"}
_SHORTEST_IN_TEXT = 4


class Mask:
    """Learns values from fields, so that it can hide them in free text too."""

    def __init__(self, fields: Collection[str]) -> None:
        self._fields = fields
        self._values: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._fields)

    @classmethod
    def of(cls, task: TaskState) -> "Mask":
        mask = cls(task.accepted.sensitive)
        if mask:
            mask.learn([task.values.data, *([c.arguments, c.value] for c in task.calls.values())])
        return mask

    def learn(self, value: Json, sensitive: bool = False) -> None:
        if not self:
            return
        if isinstance(value, dict):
            for key, item in value.items():
                self.learn(item, sensitive or key in self._fields)
        elif isinstance(value, list | tuple):
            for item in value:
                self.learn(item, sensitive)
        elif sensitive and type(value) in (str, int) and len(str(value)) >= _SHORTEST_IN_TEXT:
            self._values.add(str(value))

    def hide(self, value: Json, payload: bool = False) -> Json:
        if not self:
            return value
        if isinstance(value, dict):
            return {
                key: _starred(item)
                if payload and key in self._fields
                else self.hide(item, payload or key in _PAYLOADS)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.hide(item, payload) for item in value]
        if isinstance(value, str):
            for known in sorted(self._values, key=len, reverse=True):
                value = value.replace(known, _starred(known))
        return value


def _starred(value: Json) -> str:
    """The end of a long value stays, so that a person can tell two apart."""
    text = as_text(value)
    return "****" + (text[-4:] if len(text) >= 10 and type(value) in (str, int) else "")
