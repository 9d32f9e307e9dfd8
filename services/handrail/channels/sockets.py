"""Keeps a WebSocket to a chat platform open, reconnecting whenever it closes."""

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

HEARTBEAT_SECONDS = 30.0
MIN_BACKOFF_SECONDS = 0.25
MAX_BACKOFF_SECONDS = 60.0


class Socket:
    """Sends and receives JSON objects over a WebSocket, and skips any other frames."""

    def __init__(self, connection: aiohttp.ClientWebSocketResponse[bool]) -> None:
        self._connection = connection

    async def __aiter__(self) -> AsyncIterator[JsonObject]:
        async for message in self._connection:
            is_data = message.type in (aiohttp.WSMsgType.TEXT, aiohttp.WSMsgType.BINARY)
            if is_data and isinstance(frame := json_or_none(message.data), dict):
                yield frame

    async def send(self, frame: JsonObject) -> None:
        """Sends a frame, and ignores a broken connection, which the reading side will notice."""
        with suppress(ConnectionError, aiohttp.ClientError):
            await self._connection.send_str(encode(frame).decode())


async def stay_connected(
    name: str,
    get_url: Callable[[], Awaitable[str]],
    serve: Callable[[Socket], Awaitable[None]],
    *,
    pings: bool = True,
) -> NoReturn:
    """Connects and serves for ever, with exponential backoff between connections.

    `get_url` returns the URL for one connection. `serve` handles that connection until it ends.
    """
    backoff = MIN_BACKOFF_SECONDS
    while True:
        started = monotonic()
        try:
            await _connect(await get_url(), serve, HEARTBEAT_SECONDS if pings else None)
            failure: ChannelError = TryLater("the connection was closed")
        except ChannelError as error:
            failure = error
        if isinstance(failure, Undeliverable):
            backoff = MAX_BACKOFF_SECONDS
        elif monotonic() - started > MAX_BACKOFF_SECONDS:
            backoff = MIN_BACKOFF_SECONDS
        extra = {"event": "channel_disconnected", "channel": name}
        log.warning("channel %s: %s; connecting again in %g s", name, failure, backoff, extra=extra)
        await asyncio.sleep(backoff)
        backoff = min(backoff * 2, MAX_BACKOFF_SECONDS)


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
        # The error's message is left out, because it contains the URL, which has a credential.
        raise TryLater(f"the connection failed ({type(error).__name__})") from None
