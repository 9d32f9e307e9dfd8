"""Sends long HTTP responses a piece at a time, and drops a client that stops reading."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from handrail.telemetry.rate_limited_log import log_once_a_minute

log = logging.getLogger(__name__)

PIECE = 64 << 10
STALLED_AFTER = 20.0  # Seconds in which a client has not taken one piece.


async def send(
    request: web.Request, response: web.StreamResponse, chunks: AsyncGenerator[bytes, None]
) -> web.StreamResponse:
    """Send a body as it is made. A failure before its first chunk can still have its own status.

    A later failure cuts the connection, so that no client takes a part for the whole.
    """
    async with aclosing(chunks):
        chunk: bytes | None = await anext(chunks)
        try:
            await response.prepare(request)
            while chunk is not None and request.method != hdrs.METH_HEAD:
                for start in range(0, len(chunk), PIECE):
                    async with asyncio.timeout(STALLED_AFTER):
                        await response.write(chunk[start : start + PIECE])
                chunk = b""  # The next may be long in coming, and this one may be large.
                chunk = await anext(chunks, None)
            async with asyncio.timeout(STALLED_AFTER):
                await response.write_eof()
        except Exception as error:
            if isinstance(error, TimeoutError):
                complaint = "a client stopped reading a response, and was dropped"
                log_once_a_minute(log, logging.WARNING, "client_stalled", complaint)
            elif not isinstance(error, ConnectionError):
                log.warning("a response was cut short: %r", error, extra={"event": "response_cut"})
            if request.transport:
                request.transport.abort()  # `close` would wait for the client to read the rest.
    return response


@web.middleware
async def dropping_the_stalled(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Send any large body with `send`. aiohttp would hold it for as long as its client stays."""
    response = await handler(request)
    if not isinstance(response, web.Response) or not isinstance(body := response.body, bytes):
        return response
    if len(body) <= PIECE:
        return response

    async def whole() -> AsyncGenerator[bytes, None]:
        yield body

    streamed = web.StreamResponse(status=response.status, headers=response.headers)
    streamed.cookies.update(response.cookies)
    streamed.content_length = len(body)
    return await send(request, streamed, whole())
