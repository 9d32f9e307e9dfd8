"""Vouches for a rejected message: which entrance it came to, when, and from whom.

The broker's word on the sender does not survive the copy into `rejected`, and others may be able
to publish to that queue.
"""

import hmac
from weakref import WeakKeyDictionary

from aio_pika import IncomingMessage

from handrail.bus import AmqpMessage
from handrail.engine.context import AppContext
from handrail.store import retry_while_unavailable
from handrail.util.json import encode
from handrail.util.time import Instant

_secrets: WeakKeyDictionary[AppContext, bytes] = WeakKeyDictionary()


async def sign(app: AppContext, entrance: str, amqp_message: AmqpMessage) -> str:
    claim = f"{entrance}.{app.now()}"
    return f"{claim}.{await _signature(app, claim, amqp_message)}"


async def verify(app: AppContext, kept: IncomingMessage) -> tuple[str, Instant] | None:
    """Gives a kept copy its sender and id again. Says its entrance and time, if it is genuine."""
    kept.user_id = str(kept.headers.get("x-handrail-user", "")) or None
    kept.message_id = str(kept.headers.get("x-handrail-message-id", "")) or None
    claim, _, signature = str(kept.headers.get("x-handrail-seal")).rpartition(".")
    if not hmac.compare_digest(signature.encode(), (await _signature(app, claim, kept)).encode()):
        return None
    entrance, received = claim.split(".")
    return entrance, int(received)


async def store_fingerprint(app: AppContext) -> int:
    """The same for the replicas that share a Redis, and so a secret, and for no others."""
    return int.from_bytes(hmac.digest(await _secret(app), b"store", "sha256")[:3])


async def _secret(app: AppContext) -> bytes:
    if app not in _secrets:
        _secrets[app] = await retry_while_unavailable(app.store.signing_secret.get_or_create)
    return _secrets[app]


async def _signature(app: AppContext, claim: str, message: AmqpMessage) -> str:
    stamped = message.timestamp and int(message.timestamp.timestamp())
    envelope = (message.user_id, message.message_id, message.reply_to, stamped)
    signed = encode([claim, *(part or None for part in envelope)]) + message.body
    return hmac.digest(await _secret(app), signed, "sha256").hex()
