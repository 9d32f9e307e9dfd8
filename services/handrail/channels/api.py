"""Calls the HTTP APIs of chat platforms, and caches their access tokens.

No error quotes a URL or the body of a reply, because either may contain a token.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import TypeVar

from msgspec import Struct, convert, to_builtins
from yarl import URL

from handrail.channels.interface import Host, TryLater, Undeliverable
from handrail.http_client import HttpClient, HttpResponse, NoReply, NotSent
from handrail.util.hashing import digest
from handrail.util.json import MAX_PAYLOAD_BYTES, Json, JsonObject, encode, parse
from handrail.util.time import Instant, Millis

T = TypeVar("T")

TIMEOUT: Millis = 10_000
REPLAY_WINDOW: Millis = 300_000
_TOKEN_MARGIN: Millis = 120_000  # A token is renewed this long before it expires.
_REFUSAL_LIFETIME: Millis = 300_000


class StaleToken(TryLater):
    """Says that the platform no longer accepts the access token."""


async def send_request(
    http_client: HttpClient,
    method: str,
    url: URL,
    body: bytes | None,
    headers: Mapping[str, str],
    timeout: Millis = TIMEOUT,
) -> HttpResponse:
    """Sends one HTTP request. Raises TryLater for an outage or a rate limit."""
    headers = {"Content-Type": "application/json; charset=utf-8", **headers}
    try:
        reply = await http_client.send(method, url, headers, body, timeout, MAX_PAYLOAD_BYTES)
    except (NotSent, NoReply) as error:
        raise TryLater(str(error)) from None
    if reply.status in (408, 429) or reply.status >= 500:
        reset = reply.headers.get("x-ogw-ratelimit-reset", "")  # This is Feishu's Retry-After.
        delay = round(min(float(reset), 3600) * 1000) if reset.isdecimal() else reply.retry_after
        raise TryLater(f"{url.host} answered HTTP {reply.status}", delay or 5000)
    return reply


async def call_api(
    host: Host, method: str, url: URL, body: Json = None, headers: Mapping[str, str] = {}
) -> tuple[int, JsonObject]:
    """Calls a JSON API, and returns the HTTP status and the reply, even if they report an error.

    Raises TryLater or Undeliverable if no JSON object comes back.
    """
    content = None if body is None else encode(body)
    reply = await send_request(host.http_client, method, url, content, headers)
    if not isinstance(answer := json_or_none(reply.body or b""), dict):
        error = TryLater if reply.status < 300 else Undeliverable
        raise error(f"{url.host} answered HTTP {reply.status} without a JSON object")
    return reply.status, answer


def json_or_none(data: bytes | str) -> Json:
    try:
        return parse(data)
    except ValueError:
        return None


def is_recent(host: Host, timestamp: object, per_second: int = 1) -> bool:
    """Returns True if a callback's timestamp is within `REPLAY_WINDOW` of now.

    `per_second` is the timestamp's unit: 1 for seconds, 1_000_000 for microseconds.
    """
    text = str(timestamp)
    is_number = text.isdecimal() and len(text) < 20
    return is_number and abs(int(text) * 1000 // per_second - host.now()) <= REPLAY_WINDOW


class _CachedToken(Struct, frozen=True):
    """Holds either an access token or the platform's refusal to give one, and when it expires."""

    until: Instant
    token: str = ""
    refusal: str = ""


class TokenCache:
    """Caches an access token in the shared store, so that all replicas use the same one.

    Each replica also keeps it in memory, so that it can reply to clicks while the store is down.
    """

    def __init__(
        self, host: Host, credentials: object, fetch: Callable[[], Awaitable[tuple[Json, Json]]]
    ) -> None:
        """Takes `fetch`, which returns a new token and its lifetime in seconds."""
        self._host = host
        self._fetch = fetch
        self._key = f"token:{digest(credentials)}"
        self._cached = _CachedToken(0)
        self._lock = asyncio.Lock()

    async def use(self, action: Callable[[str], Awaitable[T]]) -> T:
        """Runs the action with a token, and once more with a new one if it raises StaleToken."""
        token = await self._token()
        try:
            return await action(token)
        except StaleToken:
            return await action(await self._token(stale=token))

    async def _token(self, stale: str | None = None) -> str:
        def is_usable() -> bool:
            return self._cached.until > self._host.now() and self._cached.token != stale

        async with self._lock:
            with suppress(TryLater):
                if not is_usable() and (shared := await self._host.store.get(self._key)):
                    self._cached = convert(shared, _CachedToken)
            if not is_usable():
                await self._renew()
            if self._cached.refusal:
                raise Undeliverable(self._cached.refusal)
            return self._cached.token

    async def _renew(self) -> None:
        try:
            token, seconds = await self._fetch()
            if not (token and isinstance(token, str) and isinstance(seconds, int)):
                raise TryLater("the platform's answer held no access token")
            lifetime = max(seconds * 1000 - _TOKEN_MARGIN, 1000)
            self._cached = _CachedToken(self._host.now() + lifetime, token)
        except Undeliverable as error:
            # The refusal is cached, because WeCom blocks an IP that keeps trying a wrong secret.
            lifetime = _REFUSAL_LIFETIME
            self._cached = _CachedToken(self._host.now() + lifetime, refusal=str(error))
        with suppress(TryLater):
            await self._host.store.set(self._key, to_builtins(self._cached), lifetime)
