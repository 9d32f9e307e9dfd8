"""Helps channels to read and authenticate HTTP callbacks."""

import hmac
import logging

from aiohttp import web

from handrail.channels.interface import Host

log = logging.getLogger(__name__)

_MAX_BODY_BYTES = 256 << 10


async def read_body(request: web.Request) -> bytes:
    """Reads the body. The size limit is low, because the sender is not authenticated yet."""
    return await request.clone(client_max_size=_MAX_BODY_BYTES).read()


def to_bytes(text: str) -> bytes:
    """Encodes a header or a query value, which may contain bytes that were not valid UTF-8."""
    return text.encode(errors="surrogatepass")


def secret_matches(given: object, expected: str) -> bool:
    """Compares a received value with a secret or a signature, in constant time."""
    return isinstance(given, str) and hmac.compare_digest(to_bytes(given), to_bytes(expected))


def refuse_callback(host: Host, reason: str) -> web.Response:
    """Logs why a callback is refused, and returns a 401.

    The response gives no reason, so that an attacker cannot use it to probe the encryption.
    """
    extra = {"event": "callback_refused", "channel": host.name}
    log.warning("channel %s refused a callback: %s", host.name, reason, extra=extra)
    return web.Response(status=401, text="this callback could not be verified")
