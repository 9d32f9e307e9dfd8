"""Forwards TCP from one replica to one server, and can delay, hold back or drop the traffic."""

import asyncio
import random
from contextlib import suppress

from yarl import URL

from handrail.dev.processes import LOOPBACK, free_port


class Proxy:
    def __init__(self, url, seed=0):
        self._target, self.port = URL(url).port, free_port()
        self.url = str(URL(url).with_port(self.port))
        self.delay = 0.0
        self.lost_replies = 0.0  # The chance that a reply is dropped and its connection closed.
        self.connected = asyncio.Event()  # Clearing this holds bytes back, like a partition.
        self.connected.set()
        self._rng, self._writers = random.Random(seed), set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._connect, LOOPBACK, self.port)
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()
        self.connected.set()

    def cut(self):
        """Aborts every open connection."""
        for writer in self._writers:
            writer.transport.abort()

    async def _connect(self, requests, client):
        ends = {client}
        with suppress(OSError, asyncio.CancelledError):
            replies, server = await asyncio.open_connection(LOOPBACK, self._target)
            ends.add(server)
            self._writers |= ends
            await asyncio.gather(self._pump(requests, server), self._pump(replies, client, True))
        self._writers -= ends
        for writer in ends:
            writer.close()

    async def _pump(self, reader, writer, replies=False):
        with suppress(OSError):
            while data := await reader.read(1 << 18):
                if self.delay:
                    await asyncio.sleep(self.delay)
                await self.connected.wait()
                if writer.is_closing() or (replies and self._rng.random() < self.lost_replies):
                    break
                writer.write(data)
                await writer.drain()
        await self.connected.wait()
        writer.close()
