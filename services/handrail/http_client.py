"""Outgoing HTTP for models and tools. It always knows whether a request may have been sent."""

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
from handrail.util.text import shorten
from handrail.util.time import Millis

_LONGEST_RETRY_AFTER = 3600
_LONGEST_HEADER = 64 << 10
_LINES_AT_ONCE = 64


class NotSent(Exception):
    """No connection was made."""


class NoReply(Exception):
    """The request may have been acted on."""


class StillRunning(NoReply):
    """Nobody has seen the work stop, so its effect may land at any time."""


class HttpResponse(Struct, frozen=True):
    status: int
    headers: Mapping[str, str]
    body: bytes | None  # None: over the limit.

    @property
    def text(self) -> str:
        return (self.body or b"").decode(errors="replace")

    @property
    def complaint(self) -> str:
        return shorten(f"HTTP {self.status} {self.text.strip()}".strip(), 500)

    @property
    def retry_after(self) -> Millis:
        value = self.headers.get("Retry-After", "0")
        try:
            is_number = value.replace(".", "", 1).isdecimal()
            seconds = (
                float(value)
                if is_number
                else _utc(parsedate_to_datetime(value)).timestamp() - time()
            )
        except (ValueError, OverflowError):
            return 0
        return round(1000 * min(max(seconds, 0), _LONGEST_RETRY_AFTER))


class _CheckedBody(aiohttp.BytesPayload):
    """aiohttp holds a request's head back for its body, so nothing has left when `check` runs."""

    def __init__(self, body: bytes, check: Callable[[], None]) -> None:
        super().__init__(body)
        self._check = check
        self.objection: Exception | None = None

    async def write_with_length(
        self, writer: AbstractStreamWriter, content_length: int | None
    ) -> None:
        try:
            self._check()
        except Exception as error:
            self.objection = error
            raise
        await super().write_with_length(writer, content_length)


class HttpClient:
    def __init__(self) -> None:
        # A server that closes an idle connection just as a write goes out makes its outcome
        # unknown, so connections are given up sooner than common servers do (gunicorn: 2 s).
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=1)
        # Cookies would pass from one tenant's calls to another's.
        self._session = aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            # At aiohttp's 8 KB, one long cookie would make the outcome of a write unknown.
            max_field_size=_LONGEST_HEADER,
        )
        if problem := _missing_internal(self._session):
            self._session.detach()  # Otherwise a warning about an unclosed session follows.
            raise IncompatibleLibrary("aiohttp", version("aiohttp"), problem)
        # aiohttp would silently repeat a PUT or DELETE whose reply was lost.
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
        """Raises NotSent or NoReply. Their messages never hold the URL, which may hold a secret.

        An event stream goes to `on_line` instead of the reply's body, and `max_bytes` is then
        for each line. `last_check` runs as the first byte is about to leave, and what it raises
        is raised here.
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
                    timeout=_connect_within(timeout),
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
            if checked and checked.objection:
                raise checked.objection from None
            raise NoReply(f"the connection broke ({type(error).__name__})") from None

    async def close(self) -> None:
        await self._session.close()


def _missing_internal(session: aiohttp.ClientSession) -> str | None:
    """Describes an internal of aiohttp that this module needs and a new session lacks, if any.

    Assigning to a renamed attribute, or overriding a renamed method, would fail silently.
    """
    if getattr(session, "_retry_connection", None) is not True:
        return "ClientSession._retry_connection is gone, so a PUT or DELETE could be sent twice"
    if not hasattr(aiohttp.BytesPayload, "write_with_length"):
        return "BytesPayload.write_with_length is gone, so a write could be sent after its deadline"
    # `send_headers` flushes buffered headers, so it exists only while aiohttp buffers them.
    if not hasattr(StreamWriter, "send_headers"):
        return "StreamWriter.send_headers is gone, so a write could be sent after its deadline"
    return None


def _utc(moment: datetime) -> datetime:
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


@lru_cache
def _connect_within(timeout: Millis) -> aiohttp.ClientTimeout:
    """Shorter than the whole, so that a host that never answers counts as not sent to."""
    return aiohttp.ClientTimeout(connect=timeout / 1000 * 0.8, ceil_threshold=float("inf"))


async def _read(stream: aiohttp.StreamReader, max_bytes: int) -> bytes | None:
    content = bytearray()
    async for chunk in stream.iter_any():
        content += chunk
        if len(content) > max_bytes:
            return None
    return bytes(content)


async def _read_lines(
    stream: aiohttp.StreamReader, max_bytes: int, on_line: Callable[[bytes], None]
) -> bytes | None:
    line = bytearray()
    async for chunk in stream.iter_any():
        for count, piece in enumerate(chunk.splitlines(keepends=True)):
            line += piece
            if len(line) > max_bytes:
                return None
            if piece.endswith((b"\n", b"\r")):
                on_line(bytes(line.removeprefix(BOM_UTF8)))
                line.clear()
            if count % _LINES_AT_ONCE == 0:
                await asyncio.sleep(0)  # A stream that never waits would starve the leases.
    if line:
        on_line(bytes(line))
    return b""
