"""Assembles the tool calls of a streamed reply from their fragments.

Servers disagree about what identifies a call. Some give every call index 0 or the same id. Some
repeat the name, make up a new id for each chunk, or send the arguments again. So a fragment is
assigned to a call by its id, index and name together, and a stream that can be read in two ways is
reported as ambiguous.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise

from msgspec import Struct

from handrail.util.json import JsonObject, parse_unambiguous


class AmbiguousStream(Exception):
    """Says that the fragments do not show for certain which calls the model made."""


class Fragment(Struct, frozen=True):
    """Holds the part of a tool call that one event of a stream carries."""

    id: str
    index: int | None
    name: str
    arguments: str


@dataclass
class _PartialCall:
    """Holds the fragments of one call that have arrived so far."""

    index: int | None
    name: str = ""
    ids: set[str] = field(default_factory=set)
    pieces: list[str] = field(default_factory=list)
    named_again: bool = False  # Whether a name arrived after the arguments had begun.

    def is_continued_by(self, fragment: Fragment) -> bool:
        if not (fragment.name and self.name):
            return True
        has_new_id = fragment.id and self.ids and fragment.id not in self.ids
        if fragment.name != self.name:
            return not (has_new_id or self.pieces)  # A name may come in fragments too.
        return not has_new_id or fragment.arguments.lstrip()[:1] not in ("", "{")

    def extend(self, fragment: Fragment) -> None:
        if fragment.id:
            self.ids.add(fragment.id)
        self.named_again |= bool(fragment.name and self.pieces)
        resent = fragment.name.startswith(self.name)
        self.name = fragment.name if resent else self.name + fragment.name
        if fragment.arguments:
            self.pieces.append(fragment.arguments)

    def arguments(self) -> JsonObject | None:
        """Returns the parsed arguments, or None if none arrived.

        Raises AmbiguousStream unless the pieces make one JSON object. Usually they are simply
        joined. But each piece may instead repeat all the text so far, the whole object may be sent
        again at the end, or the placeholder `{}` may come first.
        """
        if not (text := "".join(self.pieces)).strip():
            return None
        if (joined := _parse_object(text)) is not None:
            return joined
        first, *rest = self.pieces
        *earlier, last = self.pieces
        whole = _parse_object(last)
        is_cumulative = all(b.startswith(a) for a, b in pairwise(self.pieces))
        if is_cumulative and whole is not None and _parse_object(earlier[-1]) is None:
            return whole
        # Without ids, a repeated name after complete arguments could be the start of a second call.
        if self.ids or not self.named_again:
            if whole is not None and (is_cumulative or whole == _parse_object("".join(earlier))):
                return whole
            if first == "{}" and (after_placeholder := _parse_object("".join(rest))) is not None:
                return after_placeholder
        raise AmbiguousStream


class StreamedCalls:
    """Sorts the fragments of one stream into calls."""

    def __init__(self) -> None:
        self._calls: list[_PartialCall] = []
        # The latest call for each id and index. In a key, "" means any id and None any index.
        self._latest: dict[tuple[str, int | None], _PartialCall] = {}

    def add(self, fragment: Fragment) -> None:
        id_, index = fragment.id, fragment.index
        call = self._latest.get((id_, index)) or self._latest.get(("", index))
        if call is None or not call.is_continued_by(fragment):
            self._calls.append(call := _PartialCall(index))
            self._latest["", None] = self._latest["", index] = call
        if id_:
            self._latest[id_, None] = self._latest[id_, index] = call
        call.extend(fragment)

    def assembled(self) -> list[JsonObject]:
        """Returns each call's name and arguments. Raises AmbiguousStream."""
        match self._calls:
            case [_PartialCall(name="", pieces=pieces)]:
                # The name may be inside the arguments, where `tgi.replies.unwrap_call` finds it.
                return [{"arguments": "".join(pieces)}]
        calls = [(call, call.arguments()) for call in self._calls]
        if any(_may_be_duplicate(*earlier, *later) for earlier, later in pairwise(calls)):
            raise AmbiguousStream
        return [{"name": call.name, "arguments": arguments} for call, arguments in calls]


def _may_be_duplicate(
    call: _PartialCall,
    arguments: JsonObject | None,
    later: _PartialCall,
    later_arguments: JsonObject | None,
) -> bool:
    """Returns True if two consecutive calls could be one call that the server sent twice."""
    shares_id = not call.ids.isdisjoint(later.ids)
    if call.name != later.name or not (shares_id or call.index == later.index):
        return False
    if arguments is None or later_arguments is None:
        return True
    if arguments == later_arguments:
        return shares_id or len(call.ids) != 1
    return arguments.items() <= later_arguments.items()


def _parse_object(text: str) -> JsonObject | None:
    """Returns the text as a JSON object, or None if it is not one.

    It repairs nothing, because broken JSON may mean that a fragment was lost.
    """
    with suppress(ValueError):
        if isinstance(value := parse_unambiguous(text), dict):
            return value
    return None
