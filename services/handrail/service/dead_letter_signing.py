"""Signs dead letters, to prove which queue each came to, when, and from whom.

The broker checks a message's `user_id`, but the copy in `rejected` is published by Handrail and
loses it. Others may be able to publish to that queue, so an unsigned copy could name any sender.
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


async def sign(app: AppContext, queue: str, amqp_message: AmqpMessage) -> str:
    """Returns "<queue>.<time>.<HMAC>", for the copy's `x-handrail-seal` header."""
    origin = f"{queue}.{app.now()}"
    return f"{origin}.{await _hmac(app, origin, amqp_message)}"


async def verify(app: AppContext, dead_letter: IncomingMessage) -> tuple[str, Instant] | None:
    """Returns the queue and the time of a dead letter's arrival, or None if it is not genuine.

    Also restores the original `user_id` and `message_id` on `dead_letter`.
    """
    dead_letter.user_id = str(dead_letter.headers.get("x-handrail-user", "")) or None
    dead_letter.message_id = str(dead_letter.headers.get("x-handrail-message-id", "")) or None
    origin, _, signature = str(dead_letter.headers.get("x-handrail-seal")).rpartition(".")
    if not hmac.compare_digest(
        signature.encode(), (await _hmac(app, origin, dead_letter)).encode()
    ):
        return None
    queue, received = origin.split(".")
    return queue, int(received)


async def store_fingerprint(app: AppContext) -> int:
    """Returns a number that identifies this Redis. It is derived from the signing secret."""
    return int.from_bytes(hmac.digest(await _secret(app), b"store", "sha256")[:3])


async def _secret(app: AppContext) -> bytes:
    if app not in _secrets:
        _secrets[app] = await retry_while_unavailable(app.store.signing_secret.get_or_create)
    return _secrets[app]


async def _hmac(app: AppContext, origin: str, message: AmqpMessage) -> str:
    timestamp = message.timestamp and int(message.timestamp.timestamp())
    envelope = (message.user_id, message.message_id, message.reply_to, timestamp)
    signed = encode([origin, *(part or None for part in envelope)]) + message.body
    return hmac.digest(await _secret(app), signed, "sha256").hex()
