"""Sends a task's journal to a caller, numbered and masked, as a JSON array or as a stream."""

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

# While a client waits for a task, the task is read at least this often, because a change
# notification can be lost. An idle stream also sends a keep-alive comment at this interval.
POLL_SECONDS = 5.0
PART_BYTES = 256 << 10  # About this much of a journal is held in memory for each client.

_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-store",
    "X-Accel-Buffering": "no",
}


class EventEncoder:
    """Numbers, masks and encodes the events of a journal, leaving out the first `after`.

    It must be given every event from the start, because the mask collects the sensitive values from
    the events that it sees.
    """

    def __init__(self, after: int) -> None:
        self._after, self._seen = after, 0
        self.mask = Mask(())

    def encode(self, events: Sequence[ev.AnyEvent]) -> Iterator[tuple[int, bytes]]:
        """Returns the number and the JSON of each of the journal's next events.

        The mask collects sensitive values from `events` at once, but the events are masked only
        when the iterator is consumed. In between, the caller can pass later events to `mask.learn`.
        """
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
        self._journal, self._ref, self._encoder = journal, ref, EventEncoder(after)
        self._version = 0  # The journal has been read up to this version.
        # The mask has collected sensitive values from the events up to this version.
        self._mask_version = 0
        self.has_more = True  # The journal continues after the part that was read last.
        self.ended = False
        self.draft = ""  # The text of the model reply that is being streamed.
        self.sent_draft = ""  # The part of the draft that the client already has.

    async def read(self, frame: bytes, separator: bytes = b"") -> bytes:
        """Returns the next events as bytes. Raises Refusal if there is no such task.

        `frame` is a %-template for one event, which may use `%(seq)d` and `%(event)s`.
        """
        part, latest = await self._read_part(self._version)
        self._version, self.has_more, self.draft = part.version, part.version < latest, part.draft
        self.ended |= any(isinstance(event, ev.TaskFinished) for event in part.events)
        if any(isinstance(event, ev.ModelReplied | ev.ModelFailed) for event in part.events):
            self.sent_draft = ""
        encoded = self._encoder.encode(part.events)
        await self._learn_up_to(latest)
        return separator.join(frame % {b"seq": seq, b"event": event} for seq, event in encoded)

    async def _learn_up_to(self, latest: int) -> None:
        """Collects sensitive values from the rest of the journal, up to version `latest`.

        The mask must read ahead, because a later event can show that an earlier value is sensitive.
        """
        mask, self._mask_version = self._encoder.mask, max(self._mask_version, self._version)
        while mask and self._mask_version < latest:
            ahead, latest = await self._read_part(self._mask_version)
            mask.learn(msgspec.to_builtins(ahead.events))
            self._mask_version = ahead.version

    async def _read_part(self, version: int) -> tuple[JournalSlice, int]:
        """Returns a part of the journal after `version`, and the journal's latest version."""
        part, latest = await self._journal.read_part(self._ref, version, PART_BYTES)
        if not latest:
            raise unknown_task(self._ref.partition(":")[2])
        return part, latest


async def send_array(
    request: web.Request, journal: Journal, ref: str, after: int
) -> web.StreamResponse:
    """Responds with the current journal as a JSON array. Raises Refusal for a missing task."""

    async def chunks() -> AsyncGenerator[bytes, None]:
        reader, prefix = _Reader(journal, ref, after), b"["
        while reader.has_more:
            if events := await reader.read(b"%(event)s", b","):
                events, prefix = prefix + events, b","
                yield events
        yield b"[]" if prefix == b"[" else b"]"

    headers = {"Content-Type": "application/json"}
    return await send(request, web.StreamResponse(headers=headers), chunks())


async def send_stream(
    request: web.Request,
    journal: Journal,
    watchers: Watchers,
    ref: str,
    after: int,
    may_read: Callable[[], bool],
) -> web.StreamResponse:
    """Responds with the journal as server-sent events, until the task ends.

    Raises Refusal if there is no such task.
    """
    reader = _Reader(journal, ref, after)

    async def frames() -> bytes:
        encoded = await reader.read(b"id: %(seq)d\ndata: %(event)s\n\n")
        if not reader.has_more:
            if reader.draft not in ("", reader.sent_draft) and not reader.ended:
                encoded += _token_frame(reader.sent_draft, reader.draft)
            reader.sent_draft = reader.draft
        return encoded or b":\n\n"

    async def chunks() -> AsyncGenerator[bytes, None]:
        with watchers.watch(ref) as watcher:
            yield await frames()
            # These errors end the stream, and the client reconnects with its Last-Event-ID.
            with suppress(StoreUnavailable, NewerFormat):
                while (reader.has_more or not reader.ended) and not watchers.closing:
                    if not reader.has_more:
                        await watcher.wait(POLL_SECONDS)
                    if not may_read():  # The client's key was removed during the stream.
                        break
                    yield await frames()

    return await send(request, web.StreamResponse(headers=_HEADERS), chunks())


def _token_frame(sent_draft: str, draft: str) -> bytes:
    """Returns a `token` event with the text that `draft` adds to `sent_draft`.

    If the model has started its reply again, the event holds the whole draft.
    """
    offset = len(sent_draft) if draft.startswith(sent_draft) else 0
    token = {"type": "token", "offset": offset, "text": draft[offset:]}
    return b"event: token\ndata: %s\n\n" % encode(token)
