"""Carries the callers' messages to the fleet over HTTP and AMQP, and retries on failure."""

import asyncio
import json
from contextlib import suppress

import aio_pika
import aiohttp

from chaos.project import TENANTS, key_of

RETRY_DELAY = 0.3


class HttpTransport:
    """Sends each HTTP request to a random replica of a service."""

    def __init__(self, fleet):
        self._fleet = fleet

    async def ask(self, service, method, path, tenant, who="app", body=None):
        """Returns the status and the body of the first response that is not a 429 or a 503."""
        headers = {"Authorization": f"Bearer {key_of(tenant, who)}"}
        while True:
            url = f"{self._fleet.url_of(service)}/v1/tasks{path}"
            with suppress(aiohttp.ClientError, TimeoutError):
                async with (
                    asyncio.timeout(30),
                    self._fleet.http.request(method, url, headers=headers, json=body) as response,
                ):
                    if response.status not in (429, 503):
                        return response.status, await response.json(content_type=None)
            await asyncio.sleep(RETRY_DELAY)


class AmqpTransport:
    """Keeps one connection per tenant. All share a durable queue for replies and events."""

    def __init__(self, rabbit, namespace, on_message):
        self._rabbit, self._namespace, self._on_message = rabbit, namespace, on_message
        self._replies = f"{namespace}.callers"
        self._channels = {}
        self.losses = 0  # This counts the times that the broker has lost confirmed messages.

    async def run(self):
        await asyncio.gather(*map(self._stay_connected, TENANTS))

    async def send(self, exchange_name, tenant, body, correlation_id):
        """Publishes a message as the tenant, and retries until the broker confirms it."""

        async def publish():
            exchange = await self._channels[tenant].get_exchange(exchange_name, ensure=False)
            options = {"reply_to": self._replies, "correlation_id": correlation_id}
            message = aio_pika.Message(data, user_id=tenant, delivery_mode=2, **options)
            await exchange.publish(message, "chaos", timeout=30)

        exchange_name, data = f"{self._namespace}.{exchange_name}", json.dumps(body).encode()
        while await _fails(publish()):  # noqa: ASYNC110
            await asyncio.sleep(RETRY_DELAY)

    async def delete(self, queue):
        """Deletes one of the fleet's queues."""

        async def delete():
            async with await aio_pika.connect(self._rabbit.url) as connection:
                await (await connection.channel()).queue_delete(f"{self._namespace}.{queue}")

        while await _fails(delete()):  # noqa: ASYNC110
            await asyncio.sleep(RETRY_DELAY)

    async def note_loss(self):
        """Makes the callers resend unanswered messages, once every tenant is connected again."""
        while len(self._channels) < len(TENANTS):  # noqa: ASYNC110
            await asyncio.sleep(RETRY_DELAY)
        self.losses += 1

    async def _stay_connected(self, tenant):
        while True:
            await _fails(self._session(tenant))
            await asyncio.sleep(RETRY_DELAY)

    async def _session(self, tenant):
        async def on_message(message):
            self._on_message(message.correlation_id, json.loads(message.body))
            with suppress(Exception):  # If the channel is lost, the broker redelivers.
                await message.ack()

        url, lost = self._rabbit.url_for(tenant), asyncio.Event()
        async with await aio_pika.connect(url, timeout=10) as connection:
            channel = await connection.channel(on_return_raises=True)
            channel.close_callbacks.add(lambda *_: lost.set())
            # Use a quorum queue, because a classic one may confirm a message before it is on disk.
            quorum = {"x-queue-type": "quorum"}
            queue = await channel.declare_queue(self._replies, durable=True, arguments=quorum)
            await queue.bind(f"{self._namespace}.events", "*.*.waiting")
            await channel.set_qos(500)
            await queue.consume(on_message)
            self._channels[tenant] = channel
            try:
                await lost.wait()
            finally:
                del self._channels[tenant]


async def _fails(attempt):
    """Returns True if the coroutine raises or is cancelled.

    The coroutine runs in its own task, because aiormq reports some lost connections by cancelling
    the calling task.
    """
    (outcome,) = await asyncio.gather(attempt, return_exceptions=True)
    return isinstance(outcome, BaseException)
