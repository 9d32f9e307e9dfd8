"""What the channels that take HTTP callbacks share."""

import hmac
import logging

from aiohttp import web

from handrail.channels.interface import Host

log = logging.getLogger(__name__)

_MAX_BYTES = 256 << 10


async def body_of(request: web.Request) -> bytes:
    """Small, because it is parsed before anyone is authenticated."""
    return await request.clone(client_max_size=_MAX_BYTES).read()


def raw(text: str) -> bytes:
    """Headers and queries may hold any bytes."""
    return text.encode(errors="surrogatepass")


def matches(given: object, expected: str) -> bool:
    return isinstance(given, str) and hmac.compare_digest(raw(given), raw(expected))


def turn_away(host: Host, why: str) -> web.Response:
    """The log says why. The caller learns nothing, so that it cannot probe the cipher."""
    extra = {"event": "callback_refused", "channel": host.name}
    log.warning("channel %s refused a callback: %s", host.name, why, extra=extra)
    return web.Response(status=401, text="this callback could not be verified")
