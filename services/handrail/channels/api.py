"""Calls to a platform's HTTP API. No error quotes a URL or a reply, which may hold a token."""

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
_TOKEN_MARGIN: Millis = 120_000
_AFTER_REFUSAL: Millis = 300_000


class StaleToken(TryLater):
    """The platform no longer takes the access token."""


async def exchange(
    http_client: HttpClient,
    method: str,
    url: URL,
    body: bytes | None,
    headers: Mapping[str, str],
    timeout: Millis = TIMEOUT,
) -> HttpResponse:
    """Raises TryLater for an outage or a rate limit."""
    headers = {"Content-Type": "application/json; charset=utf-8", **headers}
    try:
        reply = await http_client.send(method, url, headers, body, timeout, MAX_PAYLOAD_BYTES)
    except (NotSent, NoReply) as error:
        raise TryLater(str(error)) from None
    if reply.status in (408, 429) or reply.status >= 500:
        reset = reply.headers.get("x-ogw-ratelimit-reset", "")  # Feishu's Retry-After.
        delay = round(min(float(reset), 3600) * 1000) if reset.isdecimal() else reply.retry_after
        raise TryLater(f"{url.host} answered HTTP {reply.status}", delay or 5000)
    return reply


async def call(
    host: Host, method: str, url: URL, body: Json = None, headers: Mapping[str, str] = {}
) -> tuple[int, JsonObject]:
    """The status and the JSON object of a reply, either of which may report an error."""
    content = None if body is None else encode(body)
    reply = await exchange(host.http_client, method, url, content, headers)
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
    text = str(timestamp)
    is_number = text.isdecimal() and len(text) < 20
    return is_number and abs(int(text) * 1000 // per_second - host.now()) <= REPLAY_WINDOW


class _Grant(Struct, frozen=True):
    until: Instant
    token: str = ""
    refusal: str = ""


class Tokens:
    """An access token that replicas share. Each keeps a copy, to answer when the store is down."""

    def __init__(
        self, host: Host, credentials: object, fetch: Callable[[], Awaitable[tuple[Json, Json]]]
    ) -> None:
        """`fetch` returns a token and its lifetime in seconds."""
        self._host, self._fetch, self._key = host, fetch, f"token:{digest(credentials)}"
        self._grant, self._lock = _Grant(0), asyncio.Lock()

    async def use(self, action: Callable[[str], Awaitable[T]]) -> T:
        token = await self._token()
        try:
            return await action(token)
        except StaleToken:
            return await action(await self._token(stale=token))

    async def _token(self, stale: str | None = None) -> str:
        def is_usable() -> bool:
            return self._grant.until > self._host.now() and self._grant.token != stale

        async with self._lock:
            with suppress(TryLater):
                if not is_usable() and (shared := await self._host.store.get(self._key)):
                    self._grant = convert(shared, _Grant)
            if not is_usable():
                await self._renew()
            if self._grant.refusal:
                raise Undeliverable(self._grant.refusal)
            return self._grant.token

    async def _renew(self) -> None:
        try:
            token, seconds = await self._fetch()
            if not (token and isinstance(token, str) and isinstance(seconds, int)):
                raise TryLater("the platform's answer held no access token")
            lifetime = max(seconds * 1000 - _TOKEN_MARGIN, 1000)
            self._grant = _Grant(self._host.now() + lifetime, token)
        except Undeliverable as error:
            # Remembered, because WeCom blocks an address that keeps trying a wrong secret.
            lifetime = _AFTER_REFUSAL
            self._grant = _Grant(self._host.now() + lifetime, refusal=str(error))
        with suppress(TryLater):
            await self._host.store.set(self._key, to_builtins(self._grant), lifetime)
