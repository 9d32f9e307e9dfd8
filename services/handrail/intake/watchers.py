"""Wakes the HTTP requests that wait for a task to change."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from handrail.api.responses import TaskView
from handrail.store.formats import read_view


class Watcher:
    """One HTTP request's subscription to the changes of one task."""

    def __init__(self) -> None:
        self._changed = asyncio.Event()
        self._view = b""

    def wake(self, view: bytes = b"") -> None:
        self._view = view
        self._changed.set()

    async def wait(self, seconds: float) -> TaskView | None:
        """Waits up to `seconds` for a change. Returns the view, if the notification carried it."""
        timer = asyncio.get_running_loop().call_later(seconds, self._changed.set)
        await self._changed.wait()
        timer.cancel()
        self._changed.clear()
        view, self._view = self._view, b""
        return read_view(view) if view else None


class Watchers:
    """Routes the change notifications from Redis to this replica's watchers."""

    def __init__(self) -> None:
        self._by_ref: defaultdict[str, set[Watcher]] = defaultdict(set)
        self.closing = False

    @contextmanager
    def watch(self, ref: str) -> Iterator[Watcher]:
        self._by_ref[ref].add(watcher := Watcher())
        try:
            yield watcher
        finally:
            self._by_ref[ref].discard(watcher)
            if not self._by_ref[ref]:
                del self._by_ref[ref]

    def on_change(self, ref: str, view: bytes) -> None:
        """Wakes a task's watchers. `view` is empty if the notification did not carry one."""
        for watcher in self._by_ref.get(ref, ()):
            watcher.wake(view)

    def wake_all(self) -> None:
        for watchers in self._by_ref.values():
            for watcher in watchers:
                watcher.wake()

    def close(self) -> None:
        self.closing = True
        self.wake_all()
