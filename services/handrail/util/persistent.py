"""Defines immutable collections that grow without copying, so that tasks fold in linear time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, TypeVar, overload

from rpds import HashTrieMap

T = TypeVar("T")


class Log(Sequence[T]):
    """Holds an immutable sequence, from which `plus` makes a longer version.

    The versions share one underlying list, and each has its own length.
    """

    __slots__ = ("_items", "_length")

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._items = list(items)
        self._length = len(self._items)

    def plus(self, item: T) -> "Log[T]":
        """Returns a new log with `item` appended."""
        longer: Log[T] = Log.__new__(Log)
        # The list is copied if another version has already appended to it. It is also copied if it
        # is empty, because an empty log may be a default value that all tasks share.
        can_share = 0 < self._length == len(self._items)
        longer._items = self._items if can_share else self._items[: self._length]
        longer._items.append(item)
        longer._length = self._length + 1
        return longer

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[T]:
        return islice(self._items, self._length)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        positions = range(self._length)
        if isinstance(index, slice):
            return [self._items[position] for position in positions[index]]
        return self._items[positions[index]]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Log) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"Log({list(self)})"


class Table(Mapping[str, T]):
    """Holds an immutable mapping that iterates in the order in which its keys were added."""

    __slots__ = ("_entries", "_keys")

    def __init__(self, entries: "HashTrieMap[str, T] | None" = None, keys: Log[str] | None = None):
        self._entries = HashTrieMap() if entries is None else entries
        self._keys = Log() if keys is None else keys

    def with_item(self, key: str, value: T) -> "Table[T]":
        """Returns a new table in which `key` maps to `value`."""
        keys = self._keys if key in self._entries else self._keys.plus(key)
        return Table(self._entries.insert(key, value), keys)

    def __getitem__(self, key: str) -> T:
        return self._entries[key]

    @overload
    def get(self, key: str, /) -> T | None: ...
    @overload
    def get(self, key: str, default: Any, /) -> Any: ...
    def get(self, key: str, default: Any = None, /) -> Any:
        return self._entries.get(key, default)

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __repr__(self) -> str:
        return f"Table({dict(self)})"
