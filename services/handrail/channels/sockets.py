"""A WebSocket that is always brought back, however it ended."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from time import monotonic
from typing import NoReturn

import aiohttp

from handrail.channels.api import TIMEOUT, json_or_none
from handrail.channels.interface import ChannelError, TryLater, Undeliverable
from handrail.util.json import JsonObject, encode

log = logging.getLogger(__name__)

# In seconds.
HEARTBEAT = 30.0
FIRST_PAUSE = 0.25
LONGEST_PAUSE = 60.0


class Socket:
    def __init__(self, connection: aiohttp.ClientWebSocketResponse[bool]) -> None:
        self._connection = connection

    async def __aiter__(self) -> AsyncIterator[JsonObject]:
        async for message in self._connection:
            is_data = message.type in (aiohttp.WSMsgType.TEXT, aiohttp.WSMsgType.BINARY)
            if is_data and isinstance(frame := json_or_none(message.data), dict):
                yield frame

    async def send(self, frame: JsonObject) -> None:
        """A frame is lost with its connection, which the reader of that connection notices."""
        with suppress(ConnectionError, aiohttp.ClientError):
            await self._connection.send_str(encode(frame).decode())


async def stay_connected(
    name: str,
    locate: Callable[[], Awaitable[str]],
    serve: Callable[[Socket], Awaitable[None]],
    *,
    pings: bool = True,
) -> NoReturn:
    """`locate` gives the URL for one connection, and `serve` returns when it is over."""
    pause = FIRST_PAUSE
    while True:
        started = monotonic()
        try:
            await _connect(await locate(), serve, HEARTBEAT if pings else None)
            fault: ChannelError = TryLater("the connection was closed")
        except ChannelError as error:
            fault = error
        if isinstance(fault, Undeliverable):
            pause = LONGEST_PAUSE
        elif monotonic() - started > LONGEST_PAUSE:
            pause = FIRST_PAUSE
        extra = {"event": "channel_disconnected", "channel": name}
        log.warning("channel %s: %s; connecting again in %g s", name, fault, pause, extra=extra)
        await asyncio.sleep(pause)
        pause = min(pause * 2, LONGEST_PAUSE)


async def _connect(
    url: str, serve: Callable[[Socket], Awaitable[None]], heartbeat: float | None
) -> None:
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(TIMEOUT / 1000)) as session,
            session.ws_connect(
                url, heartbeat=heartbeat, timeout=aiohttp.ClientWSTimeout(ws_close=1)
            ) as connection,
        ):
            await serve(Socket(connection))
    except (aiohttp.ClientError, OSError) as error:
        # Not its message, which holds the URL and so the ticket.
        raise TryLater(f"the connection failed ({type(error).__name__})") from None
