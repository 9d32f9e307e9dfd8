"""Sends HTTP requests to models and tools, and reports whether a failed one may have been sent."""

import asyncio
from codecs import BOM_UTF8
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import lru_cache
from importlib.metadata import version
from time import time

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from aiohttp.http import HttpProcessingError, StreamWriter
from msgspec import Struct
from yarl import URL

from handrail.util.errors import IncompatibleLibrary
from handrail.util.time import Millis

_MAX_RETRY_AFTER_SECONDS = 3600
_MAX_HEADER_BYTES = 64 << 10
_LINES_PER_YIELD = 64


class NotSent(Exception):
    """No connection was made, so the server certainly did not get the request."""


class NoReply(Exception):
    """No usable reply came, but the server may have acted on the request."""


class StillRunning(NoReply):
    """The work may still be running, so its effect can take place at any later time."""


class HttpResponse(Struct, frozen=True):
    status: int
    headers: Mapping[str, str]
    body: bytes | None  # None if the body was larger than `max_bytes`.

    @property
    def text(self) -> str:
        return (self.body or b"").decode(errors="replace")

    @property
    def retry_after(self) -> Millis:
        """Returns the delay that Retry-After asks for, up to an hour, or 0 if it is unusable."""
        value = self.headers.get("Retry-After", "0")
        try:
            if value.replace(".", "", 1).isdecimal():
                seconds = float(value)
            else:
                seconds = _assume_utc(parsedate_to_datetime(value)).timestamp() - time()
        except (ValueError, OverflowError):
            return 0
        return round(1000 * min(max(seconds, 0), _MAX_RETRY_AFTER_SECONDS))


class _CheckedBody(aiohttp.BytesPayload):
    """Runs `check` just before the request body is written, and stops the request if it raises.

    aiohttp buffers the headers until it writes the body, so nothing has been sent at that point.
    """

    def __init__(self, body: bytes, check: Callable[[], None]) -> None:
        super().__init__(body)
        self._check = check
        self.check_error: Exception | None = None

    async def write_with_length(
        self, writer: AbstractStreamWriter, content_length: int | None
    ) -> None:
        try:
            self._check()
        except Exception as error:
            self.check_error = error
            raise
        await super().write_with_length(writer, content_length)


class HttpClient:
    """Sends each request at most once, with no retries, redirects or cookies.

    The constructor raises IncompatibleLibrary if the installed aiohttp cannot guarantee that.
    """

    def __init__(self) -> None:
        # If a server closes an idle connection just as a write goes out, the write's outcome is
        # unknown. So we close idle connections sooner than common servers do (gunicorn: 2 s).
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=1)
        self._session = aiohttp.ClientSession(
            connector=connector,
            # Stored cookies would pass from one tenant's calls to another's.
            cookie_jar=aiohttp.DummyCookieJar(),
            # With aiohttp's limit of 8 KB, a long Set-Cookie header would make the reply
            # unreadable, and so a write's outcome unknown.
            max_field_size=_MAX_HEADER_BYTES,
        )
        if problem := _missing_internal(self._session):
            self._session.detach()  # Otherwise a warning about an unclosed session follows.
            raise IncompatibleLibrary("aiohttp", version("aiohttp"), problem)
        # Otherwise aiohttp would silently repeat a PUT or DELETE whose reply was lost.
        self._session._retry_connection = False

    async def send(
        self,
        method: str,
        url: URL,
        headers: Mapping[str, str],
        body: bytes | None,
        timeout: Millis,
        max_bytes: int,
        on_line: Callable[[bytes], None] | None = None,
        last_check: Callable[[], None] | None = None,
    ) -> HttpResponse:
        """Sends one request and returns the response, whatever its status.

        If the response is an event stream, each line goes to `on_line` instead of the body, and
        `max_bytes` limits each line. `last_check` runs just before the first byte is sent. If it
        raises, nothing is sent and its exception is raised here.

        Raises NotSent or NoReply. Their messages leave out the URL, which may hold a secret.
        """
        checked = _CheckedBody(body or b"", last_check) if last_check else None
        try:
            async with (
                asyncio.timeout(timeout / 1000),
                self._session.request(
                    method,
                    url,
                    headers=headers,
                    data=checked or body,
                    skip_auto_headers=("Content-Type",) if checked and body is None else None,
                    timeout=_connect_timeout(timeout),
                    allow_redirects=False,
                ) as response,
            ):
                if on_line and response.ok and response.content_type == "text/event-stream":
                    content = await _read_lines(response.content, max_bytes, on_line)
                else:
                    content = await _read(response.content, max_bytes)
                return HttpResponse(response.status, response.headers, content)
        except aiohttp.InvalidURL:
            raise NotSent("its URL is not valid") from None
        except aiohttp.ConnectionTimeoutError:
            raise NotSent(f"cannot connect to {url.host}:{url.port} in time") from None
        except aiohttp.ClientConnectorError as error:
            raise NotSent(f"cannot connect to {url.host}:{url.port}: {error.os_error}") from None
        except TimeoutError:
            raise StillRunning(f"no reply within {timeout / 1000:g} s") from None
        except (aiohttp.ClientError, HttpProcessingError) as error:
            if checked and checked.check_error:
                raise checked.check_error from None
            raise NoReply(f"the connection broke ({type(error).__name__})") from None

    async def close(self) -> None:
        await self._session.close()


def _missing_internal(session: aiohttp.ClientSession) -> str | None:
    """Describes an internal of aiohttp that this module needs and a new session lacks, if any.

    The check is needed because assigning to a renamed attribute, or overriding a renamed method,
    would fail silently.
    """
    if getattr(session, "_retry_connection", None) is not True:
        return "ClientSession._retry_connection is gone, so a PUT or DELETE could be sent twice"
    if not hasattr(aiohttp.BytesPayload, "write_with_length"):
        return "BytesPayload.write_with_length is gone, so a write could be sent after its deadline"
    # `send_headers` flushes buffered headers, so it exists only while aiohttp buffers them.
    if not hasattr(StreamWriter, "send_headers"):
        return "StreamWriter.send_headers is gone, so a write could be sent after its deadline"
    return None


def _assume_utc(moment: datetime) -> datetime:
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


@lru_cache
def _connect_timeout(timeout: Millis) -> aiohttp.ClientTimeout:
    """Returns a connect timeout that expires before the request's own `timeout`.

    A host that never accepts the connection then gives NotSent, and not an unknown outcome.
    """
    return aiohttp.ClientTimeout(connect=timeout / 1000 * 0.8, ceil_threshold=float("inf"))


async def _read(stream: aiohttp.StreamReader, max_bytes: int) -> bytes | None:
    """Returns the whole body, or None if it is larger than `max_bytes`."""
    content = bytearray()
    async for chunk in stream.iter_any():
        content += chunk
        if len(content) > max_bytes:
            return None
    return bytes(content)


async def _read_lines(
    stream: aiohttp.StreamReader, max_bytes: int, on_line: Callable[[bytes], None]
) -> bytes | None:
    """Passes each line to `on_line`. Returns an empty body, or None if a line is too long."""
    line = bytearray()
    async for chunk in stream.iter_any():
        for count, piece in enumerate(chunk.splitlines(keepends=True)):
            line += piece
            if len(line) > max_bytes:
                return None
            if piece.endswith((b"\n", b"\r")):
                on_line(bytes(line.removeprefix(BOM_UTF8)))
                line.clear()
            if count % _LINES_PER_YIELD == 0:
                # Without this, a fast stream would block the event loop until leases expire.
                await asyncio.sleep(0)
    if line:
        on_line(bytes(line))
    return b""
