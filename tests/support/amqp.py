"""Talks to a fleet over AMQP, as an upstream system does. `rig.amqp()` returns a caller."""

import json
from contextlib import suppress

import aio_pika
from pamqp.commands import Basic

from support.waiting import until


class _PropertiesWithoutId(Basic.Properties):
    """Message properties that drop the `message_id` which the client library adds."""

    def marshal(self):
        return Basic.Properties(reply_to=self.reply_to, delivery_mode=2).marshal()


class AmqpCaller:
    """An upstream system that publishes to the fleet and has a reply queue of its own."""

    def __init__(self, channel, namespace, user, connection=None):
        self.channel, self.namespace, self.user = channel, namespace, user
        self.connection = connection

    async def open(self):
        self.replies = await self.channel.declare_queue(exclusive=True)
        return self

    async def send(self, exchange_name, body, **properties):
        """Publishes JSON, or raw bytes, to the exchange `tasks` or `interventions`."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        properties = {"reply_to": self.replies.name, "user_id": self.user} | properties
        exchange = await self.channel.get_exchange(f"{self.namespace}.{exchange_name}")
        await exchange.publish(aio_pika.Message(data, **properties), "any.key")

    async def send_without_id(self, exchange_name, body):
        """Publishes with no `message_id`, as most clients do. aio-pika would always add one."""
        channel = await self.channel.get_underlay_channel()
        await channel.basic_publish(
            json.dumps(body).encode(),
            exchange=f"{self.namespace}.{exchange_name}",
            properties=_PropertiesWithoutId(reply_to=self.replies.name),
        )

    async def consumers(self, queue):
        """Returns how many consumers a queue has, or 0 if the queue does not exist."""
        # The broker closes a channel that asks about a missing queue, so use a spare channel.
        with suppress(aio_pika.exceptions.ChannelClosed):
            async with self.connection.channel() as channel:
                return (await channel.get_queue(queue)).declaration_result.consumer_count
        return 0

    async def take(self, queue=None):
        """Waits for the next message in `queue`, by default the reply queue, and returns it."""
        return await until(lambda: (queue or self.replies).get(no_ack=True, fail=False))

    async def reply(self, queue=None):
        """Waits for the next message, and returns its decoded body."""
        return json.loads((await self.take(queue)).body)

    async def ask(self, exchange_name, body, **properties):
        """Sends a message, and returns the body of the next reply."""
        await self.send(exchange_name, body, **properties)
        return await self.reply()

    async def subscribe(self, topic):
        """Returns a new queue that receives the fleet's events on `topic`."""
        queue = await self.channel.declare_queue(exclusive=True)
        await queue.bind(f"{self.namespace}.events", topic)
        return queue

    async def rejected(self):
        """Waits for the next dead letter, and returns it."""
        queue = await self.channel.get_queue(f"{self.namespace}.rejected")
        return await until(lambda: queue.get(no_ack=True, fail=False))
