"""A journal as callers get it: numbered, masked, and streamed as it grows."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import msgspec
from aiohttp import web

from handrail.core import events as ev
from handrail.core.masking import Mask
from handrail.core.values import encode
from handrail.intake.watchers import Watchers
from handrail.store import NewerFormat, StoreUnavailable
from handrail.store.journal import Journal

LOOK_EVERY = 5.0  # News may be lost, and an idle stream needs a sign of life.

_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-store",
    "X-Accel-Buffering": "no",
}


class Telling:
    """Takes a journal from its first event, and tells what comes after the first `after`."""

    def __init__(self, after: int) -> None:
        self._after, self._seen = after, 0
        self.mask = Mask(())

    def tell(self, events: Sequence[ev.AnyEvent]) -> Iterator[tuple[int, bytes]]:
        if events and isinstance(events[0], ev.TaskAccepted):
            self.mask = Mask(events[0].sensitive)
        plain = msgspec.to_builtins(events)
        self.mask.learn(plain)
        for event in plain:
            self._seen += 1
            if self._seen > self._after:
                yield self._seen, encode({"seq": self._seen} | self.mask.hide(event))


async def stream(
    request: web.Request, journal: Journal, watchers: Watchers, ref: str, after: int
) -> web.StreamResponse:
    telling, shown = Telling(after), ""
    response = web.StreamResponse(headers=_HEADERS)
    with watchers.watch(ref) as watcher, suppress(ConnectionError):
        tail = await journal.read(ref)  # While a failure can still have a status of its own.
        await response.prepare(request)
        while not watchers.closing:
            frames = [b"id: %d\ndata: %s\n\n" % numbered for numbered in telling.tell(tail.events)]
            ended = any(isinstance(event, ev.TaskFinished) for event in tail.events)
            if any(isinstance(event, ev.ModelReplied | ev.ModelFailed) for event in tail.events):
                shown = ""
            if tail.draft not in ("", shown) and not ended:
                frames.append(_token_frame(shown, tail.draft))
            await response.write(b"".join(frames) or b":\n\n")
            if ended:
                break
            shown = tail.draft
            try:
                await watcher.wait(LOOK_EVERY)
                tail = await journal.read(ref, tail.version)
            except (StoreUnavailable, NewerFormat):
                break  # The caller comes back with its Last-Event-ID.
    return response


def _token_frame(shown: str, draft: str) -> bytes:
    offset = len(shown) if draft.startswith(shown) else 0
    token = {"type": "token", "offset": offset, "text": draft[offset:]}
    return b"event: token\ndata: %s\n\n" % encode(token)
