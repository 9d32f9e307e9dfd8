"""An AMQP entrance. Every message is dealt with, or answered and kept with the reason."""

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

_until_confirmed = retry(
    retry=retry_if_exception_type(BrokerUnavailable), wait=wait_random_exponential(0.1, max=2)
)


class AmqpConsumer(ABC):
    def __init__(self, app: AppContext, name: str) -> None:
        self.app, self.name = app, name
        self.inbox = Inbox(
            app.broker, name, self._handle, partial(dead_letter_signing.store_fingerprint, app)
        )

    @abstractmethod
    async def handle(self, amqp_message: AmqpMessage) -> BaseModel | None:
        """Returns the reply, if one is due now. Raises Refusal."""

    @abstractmethod
    def refusal_reply(self, amqp_message: AmqpMessage, refusal: Refusal) -> BaseModel:
        """The reply to a message that was refused."""

    async def keep(self, amqp_message: AmqpMessage, refusal: Refusal) -> None:
        seal = await dead_letter_signing.sign(self.app, self.name, amqp_message)
        copy = RejectedCopy.of(amqp_message, refusal.reason, refusal.detail, seal)
        await self.deliver(OutboxMessage(secrets.token_hex(16), Raw(encode(copy)), rejected=True))

    async def _handle(self, amqp_message: AmqpMessage) -> None:
        try:
            reply = await self.handle(amqp_message)
        except Exception as error:
            if isinstance(error, Refusal):
                refusal = error
            else:
                log.exception("a message could not be handled", extra={"event": "internal_error"})
                refusal = Refusal("internal_error", "see the service's log")
            await self.keep(amqp_message, refusal)
            reply = self.refusal_reply(amqp_message, refusal)
        if reply is not None:
            await self.send_reply(amqp_message, reply)

    async def send_reply(self, amqp_message: AmqpMessage, reply: BaseModel) -> None:
        if queue := amqp_message.reply_to:
            body, correlation_id = Raw(reply.model_dump_json()), amqp_message.correlation_id
            await self.deliver(
                OutboxMessage(secrets.token_hex(16), body, None, queue, correlation_id)
            )

    @_until_confirmed
    async def deliver(self, letter: OutboxMessage) -> None:
        # A message that stayed unacknowledged would take up the room of other senders' messages.
        with suppress(CommandFailed):
            await self.app.outbox.deliver(letter)
