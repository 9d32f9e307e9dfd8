"""Puts a stream's tool calls together from their fragments.

Servers disagree about what marks a call. Some give every call index 0 or the same id, and some
repeat the name, make up a new id for each chunk, or send the arguments again. So a fragment is
placed by its id, index and name together, and whatever has two readings is reported.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise

from msgspec import Struct

from handrail.util.json import JsonObject, parse_unambiguous


class AmbiguousStream(Exception):
    """The fragments do not settle which calls the model made."""


class Fragment(Struct, frozen=True):
    id: str
    index: int | None
    name: str
    arguments: str


@dataclass
class _Call:
    index: int | None
    name: str = ""
    ids: set[str] = field(default_factory=set)
    pieces: list[str] = field(default_factory=list)
    named_again: bool = False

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
        """Returns None if none came. Raises AmbiguousStream."""
        if not (text := "".join(self.pieces)).strip():
            return None
        if (joined := _object(text)) is not None:
            return joined
        first, *rest = self.pieces
        *earlier, last = self.pieces
        whole = _object(last)
        is_cumulative = all(b.startswith(a) for a, b in pairwise(self.pieces))
        if is_cumulative and whole is not None and _object(earlier[-1]) is None:
            return whole
        # What follows whole arguments is a second call for all we know, unless ids say otherwise.
        if self.ids or not self.named_again:
            if whole is not None and (is_cumulative or whole == _object("".join(earlier))):
                return whole
            if first == "{}" and (after_placeholder := _object("".join(rest))) is not None:
                return after_placeholder
        raise AmbiguousStream


class StreamedCalls:
    def __init__(self) -> None:
        self._calls: list[_Call] = []
        # The latest call by id and index. An empty id or no index stands for any.
        self._latest: dict[tuple[str, int | None], _Call] = {}

    def add(self, fragment: Fragment) -> None:
        id_, index = fragment.id, fragment.index
        call = self._latest.get((id_, index)) or self._latest.get(("", index))
        if call is None or not call.is_continued_by(fragment):
            self._calls.append(call := _Call(index))
            self._latest["", None] = self._latest["", index] = call
        if id_:
            self._latest[id_, None] = self._latest[id_, index] = call
        call.extend(fragment)

    def assembled(self) -> list[JsonObject]:
        """Returns each call's name and arguments. Raises AmbiguousStream."""
        match self._calls:
            case [_Call(name="", pieces=pieces)]:  # TGI before 3.2 has the name in the arguments.
                return [{"arguments": "".join(pieces)}]
        calls = [(call, call.arguments()) for call in self._calls]
        if any(_may_be_one(*earlier, *later) for earlier, later in pairwise(calls)):
            raise AmbiguousStream
        return [{"name": call.name, "arguments": arguments} for call, arguments in calls]


def _may_be_one(
    call: _Call, arguments: JsonObject | None, later: _Call, later_arguments: JsonObject | None
) -> bool:
    """Whether two neighbours could be one call that the server sent twice."""
    shares_id = not call.ids.isdisjoint(later.ids)
    if call.name != later.name or not (shares_id or call.index == later.index):
        return False
    if arguments is None or later_arguments is None:
        return True
    if arguments == later_arguments:
        return shares_id or len(call.ids) != 1
    return arguments.items() <= later_arguments.items()


def _object(text: str) -> JsonObject | None:
    """Nothing is mended here, because a flaw may be a fragment that was lost."""
    with suppress(ValueError):
        if isinstance(value := parse_unambiguous(text), dict):
            return value
    return None
