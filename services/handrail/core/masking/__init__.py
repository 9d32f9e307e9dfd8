"""Hides the values of sensitive fields from people. The journal, tools and models keep them."""

import re
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from itertools import count
from typing import get_args

import msgspec

from handrail.core.masking.escapes import Span, unescaped
from handrail.core.masking.fields import MASKED, STARS, find_fields
from handrail.core.masking.known import LONG, KnownValues, folded, spellings
from handrail.core.masking.shapes import Secret, marked
from handrail.core.model.events import AnyEvent
from handrail.core.model.state import TaskState
from handrail.util.json import Json, JsonObject, as_text
from handrail.util.text import normalize

__all__ = ["MASKED", "STARS", "Mask", "masked_journal"]

_EVENTS = [event.__struct_config__.tag for event in get_args(AnyEvent)]
# Under these keys of an event or a view, all is users' data.
_PAYLOADS = {
    *("arguments", "result", "state", "updates", "params", "new_params"),
    *("data", "intent", "input", "output", "labels", "metadata", "shown"),
}
# These are Handrail's own words and ids, which a value can match only by chance.
_STRUCTURE = {
    *("type", "kind", "status", "role", "cause", "then", "decision", "decisions"),
    *("id", "task_id", "request_id", "call", "of", "turn", "key", "undo", "intervention_type"),
    *("tenant", "agent", "tool", "step", "to", "inputs", "sources", "sensitive", "into"),
    *("parent", "forked_from", "flow", "run_id", "style", "model", "prompt", "fingerprint"),
    *("by", "approvers", "approved_by", "submitted_by", "channel", "via", "result_schema"),
    *("standing", "groups", "gated_step", "seconded_by", "target", "next_step", "process"),
    *("read", "still_skipped"),
}
# A prompt is rebuilt from a masked journal. A field that it still names is a tool's parameter.
_PROMPT = {"messages", "tools", "schema"}
# Tools write these. A caller or a model could write `ssn: <payee>` to hide the payee.
_FROM_TOOLS = {"result", "cleaned", "error"}

_CURRENCY = r"(?:[A-Z]{0,3}[$€£¥￥₹]|[A-Z]{3}\b|[元円%])?"
_AMOUNT = re.compile(
    rf"{_CURRENCY} ?-?(?:0|[1-9]\d{{0,7}}|\d{{1,3}}(?:[.,]\d{{3}}){{1,4}}|\d{{1,12}}(?=[.,]\d))"
    rf"(?:[.,]\d{{1,8}})? ?{_CURRENCY}"
)
_LARGEST_AMOUNT = 10**12
_SHORTEST_IN_ARGUMENT = 6
_LONG_NUMBER = re.compile(r"\+?(?:[0-9][ -]?){10,40}")
_DATA_AS_KEY = re.compile(r"@|\d(?:[ -]?\d){3}")
_PAGE_END = re.compile(r"\n\[(?:Go on at offset \d+ of \d+|That is the end)\.\]$")
_SPACE = re.compile(r"\s")
_PATH_MARK = re.compile(r"[.\[\]]")


class Mask:
    """Hides fields by name, and learns their values so that it can hide them in any text."""

    def __init__(self, fields: Collection[str]) -> None:
        names = self._names = frozenset(name for field in fields for name in _names_of(field))
        self.is_field = cache(lambda key: not names.isdisjoint(_names_of(key)))
        self._fields_in = cache(lambda text: find_fields(text, names))
        self._spellings = cache(spellings)
        self._learnt: set[tuple[str, bool]] = set()
        self._forms: set[str] = set()
        self._trusted: set[str] = set()  # These forms were in a real field or in a tool's text.
        self._whole: set[str] = set()  # These were not cut, so their last digits may be shown.
        self._known = KnownValues()
        self._asks_for_secret = False

    def __bool__(self) -> bool:
        return bool(self._names)

    @classmethod
    def of(cls, task: TaskState) -> "Mask":
        """Return a mask that knows every value that the task's state holds."""
        if not (mask := cls(task.accepted.sensitive)):
            return mask
        mask._learn(msgspec.to_builtins([task.accepted, task.history, *task.verdicts.values()]), "")
        mask._learn([task.values.data, *([v.before.data, v.why] for v in task.visits)], "state")
        mask._learn([turn.text for turn in task.loop.turns], "")
        for call in task.calls.values():
            mask._learn([call.arguments, call.resolved], "arguments")
            mask._learn([call.value, call.error, call.cleaned, *call.past_errors], "result")
        return mask

    def learn(self, value: Json, sensitive: bool = False) -> None:
        """Note the sensitive values in events or any data. `sensitive` means all of it."""
        for item in (value if isinstance(value, list | tuple) else [value]) if self else ():
            is_event = isinstance(item, dict) and item.get("type") in _EVENTS
            self._learn(item, "" if is_event else "payload", sensitive)

    def hide(self, value: Json, payload: bool = False) -> Json:
        """Return a masked copy of events, a view or text, or with `payload` of users' data."""
        if not self:
            return value
        self._learn(value, "payload" if payload else "")
        return self._hide(value, "payload" if payload else "")

    def hide_as(self, key: str, value: Json) -> Json:
        """Mask a value as it is under this key of an event, such as `arguments` or `result`."""
        return self.hide({key: value})[key]

    def secrets_in(self, value: Json) -> tuple[str, ...]:
        """Return the known values that some data quotes, so that another task can hide them."""
        text = as_text(value)
        return tuple(sorted({text[start:end] for start, end in self._known.find(text)}))

    def _learn(self, value: Json, place: str, sensitive: bool = False) -> None:
        """`place` is the key of the event that holds the value, or empty above such keys."""
        value = self._marked(value, place)
        if isinstance(value, Secret):
            self._learn(value.value, place, True)
        elif isinstance(value, dict):
            if not place:
                self._learn_answer(value)
            for key, item in value.items():
                if place or not (key in _PROMPT or _is_approval_text(value, key)):
                    inner = place or (key if key in _PAYLOADS or key in _FROM_TOOLS else "")
                    self._learn(item, inner, sensitive or self._is_sensitive(value, key, place))
        elif isinstance(value, list | tuple):
            for item in value:
                self._learn(item, place, sensitive)
        elif sensitive and _is_plain(value):
            self._note(str(value), is_trusted=True, is_whole=True)
        elif isinstance(value, str) and (seen := (value, place in _FROM_TOOLS)) not in self._learnt:
            self._learnt.add(seen)
            for field in self._fields_in(value):
                for part in field.values:
                    self._note(part.partition("…")[0], place in _FROM_TOOLS, field.is_whole)

    def _learn_answer(self, event: JsonObject) -> None:
        """An answer is sensitive before it reaches its field, and even if it is refused."""
        if event.get("type") == "request_opened":
            self._asks_for_secret = self.is_field(event["request"].get("into") or "")
        elif self._asks_for_secret and event.get("decision") == "answer":
            self._learn(event.get("result"), "result", True)

    def _note(self, value: str, is_trusted: bool, is_whole: bool) -> None:
        forms = set() if MASKED.fullmatch(value) else self._spellings(value)
        self._known.add(forms - self._forms)
        self._forms |= forms
        self._trusted.update(forms if is_trusted else ())
        self._whole.update(forms if is_whole else ())

    def _marked(self, value: Json, place: str) -> Json:
        is_data = isinstance(value, dict | list | tuple) and place and place not in _PROMPT
        return marked(value, self.is_field) if is_data else value

    def _is_sensitive(self, holder: JsonObject, key: str, place: str) -> bool:
        if key == "data" and self.is_field(str(holder.get("source"))):
            return True  # A piece of context goes by the name of its source.
        return self.is_field(key) if place else key == "secrets"

    def _hide(self, value: Json, place: str) -> Json:
        value = self._marked(value, place)
        if isinstance(value, Secret):
            # A model chooses the name beside a value, and must not hide an amount with it.
            is_amount = place == "arguments" and _is_amount(value.value)
            return value.value if is_amount else _starred(value.value)
        if isinstance(value, dict):
            keys = value if place in ("", "payload", "arguments") else self._hide_keys(value)
            pairs = zip(keys, value, strict=True)
            return {shown: self._hide_field(value, key, place) for shown, key in pairs}
        if isinstance(value, list | tuple):
            return [self._hide(item, place) for item in value]
        if place == "arguments" and self._must_be_seen(value):
            return value
        if isinstance(value, str):
            fields = () if place in _PROMPT else self._fields_in(value)
            return self._cover(value, [*self._known.find(value), *(f.span for f in fields)])
        # A short number that equals a secret is far more likely an amount or a count.
        is_echo = place in (*_PAYLOADS, "payload") and len(str(value)) >= LONG
        return _starred(value) if is_echo and str(value) in self._forms else value

    def _hide_field(self, holder: JsonObject, key: str, place: str) -> Json:
        value = holder[key]
        if place in _PROMPT:
            return value if key in ("role", "type") else self._hide(value, place)
        if self._is_sensitive(holder, key, place):
            return _starred(value) if place or key == "data" else []
        if place:
            return self._hide(value, place)
        is_code = key in ("reason", "outcome") and not _SPACE.search(str(value))
        if key in _STRUCTURE or is_code:
            return value
        if _is_approval_text(holder, key):
            return self._hide_in_approval(value, holder.get("arguments"))
        if key == "result" and holder.get("attempt") == 0 and _is_page(value):
            value = self._cover(value, self._known.find_rest(value))
        return self._hide(value, key if key in _PAYLOADS or key in _PROMPT else "")

    def _hide_keys(self, holder: JsonObject) -> Iterator[str]:
        """Data may be keyed by a sensitive value. Masked keys are numbered to keep them apart."""
        numbers = count(1)
        for key in holder:
            shown = self._cover(key, self._known.find(key)) if _DATA_AS_KEY.search(key) else key
            yield key if shown == key else f"{shown} ({next(numbers)})"

    def _must_be_seen(self, argument: Json) -> bool:
        """An amount is never hidden, and an id or an address only if it surely is a secret."""
        if _is_amount(argument):
            return True
        if not isinstance(argument, str) or _SPACE.search(argument) or self._fields_in(argument):
            return False
        parts = (argument[start:end] for start, end in self._known.find(argument))
        return all(
            len(part) < _SHORTEST_IN_ARGUMENT or self._is_hearsay(spellings(part)) for part in parts
        )

    def _is_hearsay(self, forms: set[str]) -> bool:
        return not forms.isdisjoint(self._forms) and forms.isdisjoint(self._trusted)

    def _hide_in_approval(self, text: str, arguments: Json) -> str:
        """The text quotes callers and models. An open quote of theirs must not hide the rest."""
        spans = [f.span for f in self._fields_in(text) if not _SPACE.search(text, *f.span)]
        spans += self._known.find(text)
        amounts = {folded(str(part)) for part in self._amounts(arguments)}
        return self._cover(text, (s for s in spans if folded(text[slice(*s)]) not in amounts))

    def _amounts(self, value: Json) -> Iterator[Json]:
        if isinstance(value, dict):
            value = [item for key, item in value.items() if not self.is_field(key)]
        if isinstance(value, list | tuple):
            for item in value:
                yield from self._amounts(item)
        elif _is_amount(value):
            yield value

    def _cover(self, text: str, spans: Iterable[Span]) -> str:
        merged: list[Span] = []
        for start, end in sorted(spans):
            if merged and start < merged[-1][1]:
                merged[-1] = merged[-1][0], max(end, merged[-1][1])
            else:
                merged.append((start, end))
        parts: list[str] = []
        shown = 0
        for start, end in merged:
            parts += text[shown:start], self._stars_for(text[start:end])
            shown = end
        return "".join([*parts, text[shown:]])

    def _stars_for(self, part: str) -> str:
        if len(part) < 10 or self._whole.isdisjoint(self._spellings(part)):
            return STARS
        return _starred(unescaped(part).text)


def masked_journal(task: TaskState, events: list[AnyEvent]) -> tuple[Mask, list[AnyEvent]]:
    """Return the task's mask, and its events masked in a form that can still be folded."""
    if not (mask := Mask.of(task)):
        return mask, events
    return mask, msgspec.convert(mask.hide(msgspec.to_builtins(events)), list[AnyEvent])


def _names_of(path: str) -> set[str]:
    """A path such as `card.number` or `cards[0][number]` also goes by its last name."""
    parts = (normalize(part) for part in reversed(_PATH_MARK.split(path[-200:])))
    whole = normalize(path) or path
    return {whole, next((part for part in parts if part and not part.isdigit()), whole)}


def _is_plain(value: Json) -> bool:
    return type(value) in (str, int, float)


def _is_amount(value: Json) -> bool:
    if isinstance(value, str):
        return bool(_AMOUNT.fullmatch(value))
    return _is_plain(value) and abs(value) < _LARGEST_AMOUNT


def _is_approval_text(holder: JsonObject, key: str) -> bool:
    return key == "text" and holder.get("kind") == "approval" and isinstance(holder[key], str)


def _is_page(result: Json) -> bool:
    """A page of `read_result` may begin in the middle of a value."""
    return isinstance(result, str) and bool(_PAGE_END.search(result))


def _starred(value: Json) -> str:
    """The end of a card or phone number stays, so that a person can tell two apart."""
    if isinstance(value, str) and MASKED.fullmatch(value):
        return value
    is_number = _is_plain(value) and _LONG_NUMBER.fullmatch(str(value))
    return STARS + (str(value)[-4:] if is_number else "")
