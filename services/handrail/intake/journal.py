"""A journal as callers get it: numbered, masked, and streamed as it grows."""

from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import suppress

import msgspec
from aiohttp import web

from handrail.core.masking import Mask
from handrail.core.model import events as ev
from handrail.engine.task_handle import unknown_task
from handrail.intake.watchers import Watchers
from handrail.service.streaming import send
from handrail.store import NewerFormat, StoreUnavailable
from handrail.store.journal import Journal, JournalSlice
from handrail.util.json import encode

LOOK_EVERY = 5.0  # News may be lost, and an idle stream needs a sign of life.
PART = 256 << 10  # About so many bytes of a journal are in memory for each client.

_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-store",
    "X-Accel-Buffering": "no",
}


class EventEncoder:
    """Takes a journal from its first event, and tells what comes after the first `after`."""

    def __init__(self, after: int) -> None:
        self._after, self._seen = after, 0
        self.mask = Mask(())

    def tell(self, events: Sequence[ev.AnyEvent]) -> Iterator[tuple[int, bytes]]:
        """Learn the secrets in some events at once, and number and mask them on demand."""
        if events and isinstance(events[0], ev.TaskAccepted):
            self.mask = Mask(events[0].sensitive)
        plain = msgspec.to_builtins(events)
        self.mask.learn(plain)
        first, self._seen = self._seen + 1, self._seen + len(plain)
        return (
            (seq, encode({"seq": seq} | self.mask.hide(event)))
            for seq, event in enumerate(plain, first)
            if seq > self._after
        )


class _Reader:
    """Reads a journal for one client, a part at a time."""

    def __init__(self, journal: Journal, ref: str, after: int) -> None:
        self._journal, self._ref, self._telling = journal, ref, EventEncoder(after)
        self._version = self._learnt = 0
        self.more = True  # The journal had more than the last part.
        self.ended = False
        self.draft = ""
        self.shown = ""  # What the client has been sent of the draft.

    async def read(self, frame: bytes, separator: bytes = b"") -> bytes:
        """Return the next events, each put into `frame`. Raises Refusal if the task is gone."""
        tail, latest = await self._part(self._version)
        self._version, self.more, self.draft = tail.version, tail.version < latest, tail.draft
        self.ended |= any(isinstance(event, ev.TaskFinished) for event in tail.events)
        if any(isinstance(event, ev.ModelReplied | ev.ModelFailed) for event in tail.events):
            self.shown = ""
        told = self._telling.tell(tail.events)
        await self._learn_up_to(latest)
        return separator.join(frame % {b"seq": seq, b"event": event} for seq, event in told)

    async def _learn_up_to(self, latest: int) -> None:
        """Read ahead for the mask, since a later event can show that an earlier text is secret."""
        mask, self._learnt = self._telling.mask, max(self._learnt, self._version)
        while mask and self._learnt < latest:
            ahead, latest = await self._part(self._learnt)
            mask.learn(msgspec.to_builtins(ahead.events))
            self._learnt = ahead.version

    async def _part(self, version: int) -> tuple[JournalSlice, int]:
        tail, latest = await self._journal.read_part(self._ref, version, PART)
        if not latest:
            raise unknown_task(self._ref.partition(":")[2])
        return tail, latest


async def array(request: web.Request, journal: Journal, ref: str, after: int) -> web.StreamResponse:
    """Answer with the journal as it is now, as a JSON array. Raises Refusal."""

    async def chunks() -> AsyncGenerator[bytes, None]:
        reader, lead = _Reader(journal, ref, after), b"["
        while reader.more:
            if events := await reader.read(b"%(event)s", b","):
                events, lead = lead + events, b","
                yield events
        yield b"[]" if lead == b"[" else b"]"

    headers = {"Content-Type": "application/json"}
    return await send(request, web.StreamResponse(headers=headers), chunks())


async def stream(
    request: web.Request,
    journal: Journal,
    watchers: Watchers,
    ref: str,
    after: int,
    may_read: Callable[[], bool],
) -> web.StreamResponse:
    """Answer with the journal as server-sent events, until the task ends. Raises Refusal."""
    reader = _Reader(journal, ref, after)

    async def frames() -> bytes:
        told = await reader.read(b"id: %(seq)d\ndata: %(event)s\n\n")
        if not reader.more:
            if reader.draft not in ("", reader.shown) and not reader.ended:
                told += _token_frame(reader.shown, reader.draft)
            reader.shown = reader.draft
        return told or b":\n\n"

    async def chunks() -> AsyncGenerator[bytes, None]:
        with watchers.watch(ref) as watcher:
            yield await frames()
            # After these the caller comes back with its Last-Event-ID.
            with suppress(StoreUnavailable, NewerFormat):
                while (reader.more or not reader.ended) and not watchers.closing:
                    if not reader.more:
                        await watcher.wait(LOOK_EVERY)
                    if not may_read():  # Its key has been removed meanwhile.
                        break
                    yield await frames()

    return await send(request, web.StreamResponse(headers=_HEADERS), chunks())


def _token_frame(shown: str, draft: str) -> bytes:
    offset = len(shown) if draft.startswith(shown) else 0
    token = {"type": "token", "offset": offset, "text": draft[offset:]}
    return b"event: token\ndata: %s\n\n" % encode(token)
