"""Walks events, views and users' data to learn sensitive values and to hide them.

How a value is treated depends on its *section*: the key of the event or view that it lies under,
such as "arguments" or "result". The section is "" for the keys of the event itself, and "payload"
for users' data that is not part of an event.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from itertools import count

import msgspec

from handrail.core.masking.escapes import Span, unescaped
from handrail.core.masking.event_keys import (
    EVENT_TYPES,
    PAYLOAD_KEYS,
    PROMPT_KEYS,
    STRUCTURAL_KEYS,
    TOOL_OUTPUT_KEYS,
)
from handrail.core.masking.json_fields import Sensitive, mark_sensitive
from handrail.core.masking.known_values import MIN_LONG_CHARS, KnownValues, fold_case, search_forms
from handrail.core.masking.text_fields import find_fields
from handrail.core.masking.values import MASKED, STARS, is_amount, is_string_or_number, starred
from handrail.core.model.events import AnyEvent
from handrail.core.model.state import TaskState
from handrail.util.json import Json, JsonObject, as_text
from handrail.util.text import normalize

# In an argument of one word, a match that is shorter than this is taken to be a coincidence.
_MIN_HIDDEN_ARGUMENT_CHARS = 6
_KEY_LIKE_DATA = re.compile(r"@|\d(?:[ -]?\d){3}")  # An email address, or four digits in a row.
_PAGE_END = re.compile(r"\n\[(?:Go on at offset \d+ of \d+|That is the end)\.\]$")
_SPACE = re.compile(r"\s")
_PATH_SEPARATOR = re.compile(r"[.\[\]]")


class Mask:
    """Hides fields by name, and *learns* (collects) their values, to hide those in any text.

    A mask is falsy if it has no fields to hide.
    """

    def __init__(self, fields: Collection[str]) -> None:
        names = frozenset(name for field in fields for name in _names_of(field))
        self._names = names
        # Returns True if a key, in any style of spelling, names a sensitive field.
        self.is_field = cache(lambda key: not names.isdisjoint(_names_of(key)))
        self._fields_in = cache(lambda text: find_fields(text, names))
        self._search_forms = cache(search_forms)
        # Each entry is a text, and whether a tool wrote it.
        self._scanned_texts: set[tuple[str, bool]] = set()
        self._known_values = KnownValues()
        self._forms: set[str] = set()  # The search forms of every learnt value.
        # The forms of the values from a JSON field or from a tool's text. See `TOOL_OUTPUT_KEYS`.
        self._trusted_forms: set[str] = set()
        # The forms of the values that were not cut short. Only these may show their last digits.
        self._whole_forms: set[str] = set()
        # The answer to the last request goes into a sensitive field.
        self._answer_is_sensitive = False

    def __bool__(self) -> bool:
        return bool(self._names)

    @classmethod
    def of(cls, task: TaskState) -> "Mask":
        """Returns a mask that has collected every sensitive value in the `TaskState`."""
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
        """Collects the sensitive values in events or other data, so that they can be hidden later.

        With `sensitive`, every value in the data counts as sensitive.
        """
        if not self:
            return
        for item in value if isinstance(value, list | tuple) else [value]:
            is_event = isinstance(item, dict) and item.get("type") in EVENT_TYPES
            self._learn(item, "" if is_event else "payload", sensitive)

    def hide(self, value: Json, payload: bool = False) -> Json:
        """Returns a masked copy of events, a view or text, after collecting its sensitive values.

        Pass `payload=True` for users' data, whose keys must not be taken for those of an event.
        """
        if not self:
            return value
        section = "payload" if payload else ""
        self._learn(value, section)
        return self._hide(value, section)

    def hide_as(self, key: str, value: Json) -> Json:
        """Masks a value as if it were under this key of an event, such as `arguments`."""
        return self.hide({key: value})[key]

    def secrets_in(self, value: Json) -> tuple[str, ...]:
        """Returns the known sensitive values that occur in `value`, for another task to hide."""
        text = as_text(value)
        return tuple(sorted({text[start:end] for start, end in self._known_values.find(text)}))

    def _learn(self, value: Json, section: str, sensitive: bool = False) -> None:
        value = self._mark_sensitive(value, section)
        if isinstance(value, Sensitive):
            self._learn(value.value, section, True)
        elif isinstance(value, dict):
            if not section:
                self._learn_answer(value)
            for key, item in value.items():
                if not section and (key in PROMPT_KEYS or _is_approval_text(value, key)):
                    continue
                starts_section = not section and (key in PAYLOAD_KEYS or key in TOOL_OUTPUT_KEYS)
                is_sensitive = sensitive or self._is_sensitive(value, key, section)
                self._learn(item, key if starts_section else section, is_sensitive)
        elif isinstance(value, list | tuple):
            for item in value:
                self._learn(item, section, sensitive)
        elif sensitive and is_string_or_number(value):
            self._remember(str(value), is_trusted=True, is_whole=True)
        elif isinstance(value, str):
            is_from_tool = section in TOOL_OUTPUT_KEYS
            if (value, is_from_tool) not in self._scanned_texts:
                self._scanned_texts.add((value, is_from_tool))
                for field in self._fields_in(value):
                    for part in field.values:
                        self._remember(part.partition("…")[0], is_from_tool, field.is_whole)

    def _learn_answer(self, event: JsonObject) -> None:
        """Learns the answer to a question whose `into` is sensitive.

        The answer must be hidden before it reaches that field, and even if it is refused.
        """
        if event.get("type") == "request_opened":
            self._answer_is_sensitive = self.is_field(event["request"].get("into") or "")
        elif self._answer_is_sensitive and event.get("decision") == "answer":
            self._learn(event.get("result"), "result", True)

    def _remember(self, value: str, is_trusted: bool, is_whole: bool) -> None:
        forms = set() if MASKED.fullmatch(value) else self._search_forms(value)
        self._known_values.add(forms - self._forms)
        self._forms |= forms
        if is_trusted:
            self._trusted_forms |= forms
        if is_whole:
            self._whole_forms |= forms

    def _mark_sensitive(self, value: Json, section: str) -> Json:
        is_data = isinstance(value, dict | list | tuple) and section and section not in PROMPT_KEYS
        return mark_sensitive(value, self.is_field) if is_data else value

    def _is_sensitive(self, parent: JsonObject, key: str, section: str) -> bool:
        """Returns True if the whole of `parent[key]` is sensitive."""
        if key == "data" and self.is_field(str(parent.get("source"))):
            return True  # An item of a task's `context` is named by its `source`.
        # Outside users' data, the only sensitive key is `secrets`, in a conversation's `Exchange`.
        return self.is_field(key) if section else key == "secrets"

    def _hide(self, value: Json, section: str) -> Json:
        value = self._mark_sensitive(value, section)
        if isinstance(value, Sensitive):
            # An amount in a call's arguments stays visible. Otherwise a model could hide it from an
            # approver by writing {"name": "ssn", "value": 9000}.
            is_visible = section == "arguments" and is_amount(value.value)
            return value.value if is_visible else starred(value.value)
        if isinstance(value, dict):
            keys = value if section in ("", "payload", "arguments") else self._hide_keys(value)
            pairs = zip(keys, value, strict=True)
            return {new_key: self._hide_field(value, key, section) for new_key, key in pairs}
        if isinstance(value, list | tuple):
            return [self._hide(item, section) for item in value]
        if section == "arguments" and self._must_stay_visible(value):
            return value
        if isinstance(value, str):
            fields = () if section in PROMPT_KEYS else self._fields_in(value)
            spans = [*self._known_values.find(value), *(field.span for field in fields)]
            return self._hide_spans(value, spans)
        # Only long numbers are hidden, because a short one that equals a sensitive value is far
        # more likely to be an amount or a count.
        is_data = section in PAYLOAD_KEYS or section == "payload"
        if is_data and len(str(value)) >= MIN_LONG_CHARS and str(value) in self._forms:
            return starred(value)
        return value

    def _hide_field(self, parent: JsonObject, key: str, section: str) -> Json:
        """Returns the masked value of `parent[key]`."""
        value = parent[key]
        if section in PROMPT_KEYS:
            return value if key in ("role", "type") else self._hide(value, section)
        if self._is_sensitive(parent, key, section):
            # `secrets` must stay a list, so that the masked event can still be decoded.
            return starred(value) if section or key == "data" else []
        if section:
            return self._hide(value, section)
        # A one-word reason or outcome, such as "tool_failed", stays visible for programs to read.
        is_code = key in ("reason", "outcome") and not _SPACE.search(str(value))
        if key in STRUCTURAL_KEYS or is_code:
            return value
        if _is_approval_text(parent, key):
            return self._hide_approval_text(value, parent.get("arguments"))
        # A page from `read_result` may begin in the middle of a sensitive value.
        if key == "result" and parent.get("attempt") == 0 and _is_page(value):
            value = self._hide_spans(value, self._known_values.find_tail(value))
        return self._hide(value, key if key in PAYLOAD_KEYS or key in PROMPT_KEYS else "")

    def _hide_keys(self, data: JsonObject) -> Iterator[str]:
        """Yields the keys with sensitive values hidden, and numbered so that they stay distinct."""
        numbers = count(1)
        for key in data:
            masked = key
            if _KEY_LIKE_DATA.search(key):
                masked = self._hide_spans(key, self._known_values.find(key))
            yield key if masked == key else f"{masked} ({next(numbers)})"

    def _must_stay_visible(self, argument: Json) -> bool:
        """Returns True if approvers must see the argument, even if it matches a sensitive value.

        That is so for any amount. It is also so for a single word, such as an id or an address,
        unless a long enough part of the word matches a value in `_trusted_forms`.
        """
        if is_amount(argument):
            return True
        if not isinstance(argument, str) or _SPACE.search(argument) or self._fields_in(argument):
            return False
        parts = (argument[start:end] for start, end in self._known_values.find(argument))
        return all(len(p) < _MIN_HIDDEN_ARGUMENT_CHARS or self._is_untrusted(p) for p in parts)

    def _is_untrusted(self, value: str) -> bool:
        """Returns True if the value was learnt only from text that a caller or a model wrote."""
        forms = search_forms(value)
        return not forms.isdisjoint(self._forms) and forms.isdisjoint(self._trusted_forms)

    def _hide_approval_text(self, text: str, arguments: Json) -> str:
        """Masks an approval request's text, except for the amounts that are among `arguments`.

        The text quotes callers and models. A named field in it is hidden only if its value is one
        word, because an unclosed quote, as in `ssn: "x`, would hide the rest of the line.
        """
        spans = [f.span for f in self._fields_in(text) if not _SPACE.search(text, *f.span)]
        spans += self._known_values.find(text)
        amounts = {fold_case(str(amount)) for amount in self._amounts_in(arguments)}
        to_hide = (span for span in spans if fold_case(text[slice(*span)]) not in amounts)
        return self._hide_spans(text, to_hide)

    def _amounts_in(self, value: Json) -> Iterator[Json]:
        """Yields the amounts at any depth of the value, except those in sensitive fields."""
        if isinstance(value, dict):
            value = [item for key, item in value.items() if not self.is_field(key)]
        if isinstance(value, list | tuple):
            for item in value:
                yield from self._amounts_in(item)
        elif is_amount(value):
            yield value

    def _hide_spans(self, text: str, spans: Iterable[Span]) -> str:
        """Returns the text with stars in place of the spans, which may overlap."""
        merged: list[Span] = []
        for start, end in sorted(spans):
            if merged and start < merged[-1][1]:
                merged[-1] = merged[-1][0], max(end, merged[-1][1])
            else:
                merged.append((start, end))
        parts: list[str] = []
        position = 0
        for start, end in merged:
            parts += text[position:start], self._stars_for(text[start:end])
            position = end
        return "".join([*parts, text[position:]])

    def _stars_for(self, part: str) -> str:
        """Returns the stars that replace a part of a text.

        A long number keeps its last four digits, but only if it is known not to have been cut
        short.
        """
        if len(part) < 10 or self._whole_forms.isdisjoint(self._search_forms(part)):
            return STARS
        return starred(unescaped(part).text)


def masked_journal(task: TaskState, events: list[AnyEvent]) -> tuple[Mask, list[AnyEvent]]:
    """Returns the task's mask, and its events masked in a form that can still be folded."""
    if not (mask := Mask.of(task)):
        return mask, events
    return mask, msgspec.convert(mask.hide(msgspec.to_builtins(events)), list[AnyEvent])


def _names_of(path: str) -> set[str]:
    """Returns the normalised names that a key goes by: itself, and the last name in its path.

    For example, `cards[0][number]` goes by "cards0number" and by "number".
    """
    parts = (normalize(part) for part in reversed(_PATH_SEPARATOR.split(path[-200:])))
    whole = normalize(path) or path
    return {whole, next((part for part in parts if part and not part.isdigit()), whole)}


def _is_approval_text(parent: JsonObject, key: str) -> bool:
    return key == "text" and parent.get("kind") == "approval" and isinstance(parent[key], str)


def _is_page(result: Json) -> bool:
    """Returns True if the result is a page from the built-in tool `read_result`."""
    return isinstance(result, str) and bool(_PAGE_END.search(result))
