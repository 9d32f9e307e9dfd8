"""Vouches for a rejected message: which entrance it came to, when, and from whom.

The broker's word on the sender does not survive the copy into `rejected`, and others may be able
to publish to that queue.
"""

import hmac
import secrets
from weakref import WeakKeyDictionary

from aio_pika import IncomingMessage

from handrail.bus import Delivery
from handrail.core.values import Instant, encode
from handrail.runtime.node import Node
from handrail.store import patiently

_secrets: WeakKeyDictionary[Node, bytes] = WeakKeyDictionary()


async def seal(node: Node, entrance: str, delivery: Delivery) -> str:
    claim = f"{entrance}.{node.now()}"
    return f"{claim}.{await _signature(node, claim, delivery)}"


async def unseal(node: Node, kept: IncomingMessage) -> tuple[str, Instant] | None:
    """Gives a kept copy its sender and id again. Says its entrance and time, if it is genuine."""
    kept.user_id = str(kept.headers.get("x-handrail-user", "")) or None
    kept.message_id = str(kept.headers.get("x-handrail-message-id", "")) or None
    claim, _, signature = str(kept.headers.get("x-handrail-seal")).rpartition(".")
    if not hmac.compare_digest(signature.encode(), (await _signature(node, claim, kept)).encode()):
        return None
    entrance, received = claim.split(".")
    return entrance, int(received)


async def mark_of_store(node: Node) -> int:
    """The same for the replicas that share a Redis, and so a secret, and for no others."""
    return int.from_bytes(hmac.digest(await _secret(node), b"store", "sha256")[:3])


async def _secret(node: Node) -> bytes:
    if node not in _secrets:
        _secrets[node] = await patiently(lambda: _shared_secret(node))
    return _secrets[node]


async def _signature(node: Node, claim: str, message: Delivery) -> str:
    stamped = message.timestamp and int(message.timestamp.timestamp())
    envelope = (message.user_id, message.message_id, message.reply_to, stamped)
    signed = encode([claim, *(part or None for part in envelope)]) + message.body
    return hmac.digest(await _secret(node), signed, "sha256").hex()


async def _shared_secret(node: Node) -> bytes:
    redis, key = node.store.redis, f"{node.store.redis.prefix}seal"
    await redis.script("put", key, secrets.token_hex(32), "NX", replicated=True)
    return bytes(await redis.command("GET", key))
