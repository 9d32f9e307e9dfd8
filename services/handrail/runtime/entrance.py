"""An AMQP entrance. Every message is dealt with, or answered and kept with the reason."""

import logging
from abc import ABC, abstractmethod
from functools import partial

from pydantic import BaseModel
from tenacity import retry, retry_if_exception_type, wait_random_exponential

from handrail.bus import BrokerUnavailable, Delivery, Inbox
from handrail.core.messages import Refusal
from handrail.runtime import seals
from handrail.runtime.node import Node

log = logging.getLogger(__name__)

_until_confirmed = retry(
    retry=retry_if_exception_type(BrokerUnavailable), wait=wait_random_exponential(0.1, max=2)
)


class Entrance(ABC):
    def __init__(self, node: Node, name: str) -> None:
        self.node, self.name = node, name
        self.inbox = Inbox(node.broker, name, self._handle, partial(seals.mark_of_store, node))

    @abstractmethod
    async def take(self, delivery: Delivery) -> BaseModel | None:
        """Returns the reply, if one is due now. Raises Refusal."""

    @abstractmethod
    def phrase(self, delivery: Delivery, refusal: Refusal) -> BaseModel:
        """The reply to a message that was refused."""

    @_until_confirmed
    async def keep(self, delivery: Delivery, refusal: Refusal) -> None:
        seal = await seals.seal(self.node, self.name, delivery)
        await self.node.publisher.keep_rejected(delivery, refusal.reason, refusal.detail, seal)

    async def _handle(self, delivery: Delivery) -> None:
        try:
            reply = await self.take(delivery)
        except Exception as error:
            if isinstance(error, Refusal):
                refusal = error
            else:
                log.exception("a message could not be handled", extra={"event": "internal_error"})
                refusal = Refusal("internal_error", "see the service's log")
            await self.keep(delivery, refusal)
            reply = self.phrase(delivery, refusal)
        if reply is not None and delivery.reply_to:
            await self._answer(delivery.reply_to, reply, delivery.correlation_id)

    @_until_confirmed
    async def _answer(self, queue: str, reply: BaseModel, correlation_id: str | None) -> None:
        body = reply.model_dump_json().encode()
        await self.node.publisher.reply(queue, body, None, correlation_id)
