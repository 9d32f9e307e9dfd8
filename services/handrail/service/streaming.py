"""Sends long HTTP responses a piece at a time, and drops a client that stops reading."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from handrail.telemetry.rate_limited_log import log_once_a_minute

log = logging.getLogger(__name__)

PIECE_BYTES = 64 << 10
STALLED_AFTER = 20.0  # A client is dropped if it takes more seconds than this to read one piece.


async def send(
    request: web.Request, response: web.StreamResponse, chunks: AsyncGenerator[bytes, None]
) -> web.StreamResponse:
    """Sends a response's body while `chunks` is still producing it.

    An error before the first chunk is raised, so that it can get its own HTTP status. A later error
    aborts the connection, so that no client mistakes a part of the body for the whole.
    """
    async with aclosing(chunks):
        chunk: bytes | None = await anext(chunks)
        try:
            await response.prepare(request)
            while chunk is not None and request.method != hdrs.METH_HEAD:
                for start in range(0, len(chunk), PIECE_BYTES):
                    async with asyncio.timeout(STALLED_AFTER):
                        await response.write(chunk[start : start + PIECE_BYTES])
                chunk = b""  # This frees a large chunk during the wait for the next.
                chunk = await anext(chunks, None)
            async with asyncio.timeout(STALLED_AFTER):
                await response.write_eof()
        except Exception as error:
            if isinstance(error, TimeoutError):
                text = "a client stopped reading a response, and was dropped"
                log_once_a_minute(log, logging.WARNING, "client_stalled", text)
            elif not isinstance(error, ConnectionError):
                log.warning("a response was cut short: %r", error, extra={"event": "response_cut"})
            if request.transport:
                request.transport.abort()  # `close` would wait for the client to read the rest.
    return response


@web.middleware
async def stream_large_bodies(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Sends any large body through `send`, so that a stalled client is dropped.

    aiohttp would otherwise keep the body in memory for as long as the client stays connected.
    """
    response = await handler(request)
    if not isinstance(response, web.Response) or not isinstance(body := response.body, bytes):
        return response
    if len(body) <= PIECE_BYTES:
        return response

    async def one_chunk() -> AsyncGenerator[bytes, None]:
        yield body

    streamed = web.StreamResponse(status=response.status, headers=response.headers)
    streamed.cookies.update(response.cookies)
    streamed.content_length = len(body)
    return await send(request, streamed, one_chunk())
