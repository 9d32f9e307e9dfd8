"""Outgoing HTTP for models and tools. It always knows whether a request may have been sent."""

import asyncio
from collections.abc import Callable, Mapping
from email.utils import parsedate_to_datetime
from functools import lru_cache
from time import time

import aiohttp
from aiohttp.http import HttpProcessingError
from msgspec import Struct
from yarl import URL

from handrail.core.values import Millis, shorten

_LONGEST_RETRY_AFTER = 3600


class NotSent(Exception):
    """No connection was made."""


class NoReply(Exception):
    """The request may have been acted on."""


class Reply(Struct, frozen=True):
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
            seconds = (
                int(value) if value.isdigit() else parsedate_to_datetime(value).timestamp() - time()
            )
        except ValueError:
            return 0
        return round(1000 * min(max(seconds, 0), _LONGEST_RETRY_AFTER))


class Transport:
    def __init__(self) -> None:
        # A server that closes an idle connection just as a write goes out makes its outcome
        # unknown, so connections are given up sooner than common servers do (gunicorn: 2 s).
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=1)
        # Cookies would pass from one tenant's calls to another's.
        self._session = aiohttp.ClientSession(
            connector=connector, cookie_jar=aiohttp.DummyCookieJar()
        )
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
    ) -> Reply:
        """Raises NotSent or NoReply. Their messages never hold the URL, which may hold a secret.

        An event stream goes to `on_line` instead of the reply's body.
        """
        try:
            async with (
                asyncio.timeout(timeout / 1000),
                self._session.request(
                    method,
                    url,
                    headers=headers,
                    data=body,
                    timeout=_connect_within(timeout),
                    allow_redirects=False,
                ) as response,
            ):
                if on_line and response.content_type == "text/event-stream":
                    async for line in response.content:
                        on_line(line)
                content = await _read(response.content, max_bytes)
                return Reply(response.status, response.headers, content)
        except aiohttp.ConnectionTimeoutError:
            raise NotSent(f"cannot connect to {url.host}:{url.port} in time") from None
        except aiohttp.ClientConnectorError as error:
            raise NotSent(f"cannot connect to {url.host}:{url.port}: {error.os_error}") from None
        except TimeoutError:
            raise NoReply(f"no reply within {timeout / 1000:g} s") from None
        except (aiohttp.ClientError, HttpProcessingError) as error:
            raise NoReply(f"the connection broke ({type(error).__name__})") from None

    async def close(self) -> None:
        await self._session.close()


@lru_cache
def _connect_within(timeout: Millis) -> aiohttp.ClientTimeout:
    """Shorter than the whole, so that a host that never answers counts as not sent to."""
    return aiohttp.ClientTimeout(connect=timeout / 1000 * 0.8, ceil_threshold=float("inf"))


async def _read(stream: aiohttp.StreamReader, max_bytes: int) -> bytes | None:
    content = b""
    while not stream.at_eof():
        content += await stream.readany()
        if len(content) > max_bytes:
            return None
    return content
