"""Consumes one of the fleet's AMQP queues, and turns each refused message into a dead letter."""

import logging
import secrets
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import partial

from msgspec import Raw
from pydantic import BaseModel
from tenacity import retry, retry_if_exception_type, wait_random_exponential

from handrail.api.messages import Refusal
from handrail.bus import AmqpMessage, BrokerUnavailable, Inbox, RejectedCopy
from handrail.engine.context import AppContext
from handrail.service import dead_letter_signing
from handrail.store import CommandFailed, OutboxMessage
from handrail.util.json import encode

log = logging.getLogger(__name__)

_retry_until_confirmed = retry(
    retry=retry_if_exception_type(BrokerUnavailable), wait=wait_random_exponential(0.1, max=2)
)


class AmqpConsumer(ABC):
    """Handles the messages of the queue `name`. Subclasses say what a message means."""

    def __init__(self, app: AppContext, name: str) -> None:
        self.app, self.name = app, name
        self.inbox = Inbox(
            app.broker, name, self._on_message, partial(dead_letter_signing.store_fingerprint, app)
        )

    @abstractmethod
    async def handle(self, amqp_message: AmqpMessage) -> BaseModel | None:
        """Acts on a message, and returns the reply if one is due now. Raises Refusal."""

    @abstractmethod
    def refusal_reply(self, amqp_message: AmqpMessage, refusal: Refusal) -> BaseModel:
        """Returns the reply to a message that was refused."""

    async def keep_dead_letter(self, amqp_message: AmqpMessage, refusal: Refusal) -> None:
        """Publishes a signed copy of a message, with the reason, to the queue `rejected`."""
        signature = await dead_letter_signing.sign(self.app, self.name, amqp_message)
        copy = RejectedCopy.of(amqp_message, refusal.reason, refusal.detail, signature)
        await self.publish(OutboxMessage(secrets.token_hex(16), Raw(encode(copy)), rejected=True))

    async def _on_message(self, amqp_message: AmqpMessage) -> None:
        try:
            reply = await self.handle(amqp_message)
        except Exception as error:
            if isinstance(error, Refusal):
                refusal = error
            else:
                log.exception("a message could not be handled", extra={"event": "internal_error"})
                refusal = Refusal("internal_error", "see the service's log")
            await self.keep_dead_letter(amqp_message, refusal)
            reply = self.refusal_reply(amqp_message, refusal)
        if reply is not None:
            await self.send_reply(amqp_message, reply)

    async def send_reply(self, amqp_message: AmqpMessage, reply: BaseModel) -> None:
        if queue := amqp_message.reply_to:
            body, correlation_id = Raw(reply.model_dump_json()), amqp_message.correlation_id
            await self.publish(
                OutboxMessage(
                    secrets.token_hex(16), body, queue=queue, correlation_id=correlation_id
                )
            )

    @_retry_until_confirmed
    async def publish(self, message: OutboxMessage) -> None:
        """Publishes a message that is not in the outbox, retrying while the broker is down."""
        # If its queue refuses `message`, and Redis cannot store it for later, it is dropped.
        # Otherwise the incoming message that led to it would stay unacknowledged, and use up a
        # prefetch slot that other senders need.
        with suppress(CommandFailed):
            await self.app.outbox.publish(message)
