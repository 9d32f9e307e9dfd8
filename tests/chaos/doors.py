"""How callers reach the fleet. Like careful real ones, they try again until they are answered."""

import asyncio
import json
from contextlib import suppress

import aio_pika
import aiohttp

from chaos.stories import TENANTS, key_of

PAUSE = 0.3


class Http:
    def __init__(self, stack):
        self._stack = stack

    async def ask(self, service, method, path, tenant, who="app", body=None):
        """The status and the body of the first answer that is not "later"."""
        headers = {"Authorization": f"Bearer {key_of(tenant, who)}"}
        while True:
            url = f"{self._stack.url_of(service)}/v1/tasks{path}"
            with suppress(aiohttp.ClientError, TimeoutError):
                async with (
                    asyncio.timeout(30),
                    self._stack.http.request(method, url, headers=headers, json=body) as response,
                ):
                    if response.status not in (429, 503):
                        return response.status, await response.json(content_type=None)
            await asyncio.sleep(PAUSE)


class Amqp:
    """Each tenant's own login, and one durable queue for replies and events."""

    def __init__(self, rabbit, namespace, on_message):
        self._rabbit, self._namespace, self._on_message = rabbit, namespace, on_message
        self._replies = f"{namespace}.callers"
        self._channels = {}
        self.losses = 0  # How often the broker has lost messages that it had confirmed.

    async def run(self):
        await asyncio.gather(*map(self._stay_connected, TENANTS))

    async def send(self, entrance, tenant, body, correlation_id):
        async def publish():
            exchange = await self._channels[tenant].get_exchange(entrance, ensure=False)
            options = {"reply_to": self._replies, "correlation_id": correlation_id}
            message = aio_pika.Message(data, user_id=tenant, delivery_mode=2, **options)
            await exchange.publish(message, "chaos", timeout=30)

        entrance, data = f"{self._namespace}.{entrance}", json.dumps(body).encode()
        while await _failure_of(publish()):  # noqa: ASYNC110
            await asyncio.sleep(PAUSE)

    async def delete(self, queue):
        async def delete():
            async with await aio_pika.connect(self._rabbit.url) as connection:
                await (await connection.channel()).queue_delete(f"{self._namespace}.{queue}")

        while await _failure_of(delete()):  # noqa: ASYNC110
            await asyncio.sleep(PAUSE)

    async def note_loss(self):
        """Once replies can reach the callers again, have them ask for what they have missed."""
        while len(self._channels) < len(TENANTS):  # noqa: ASYNC110
            await asyncio.sleep(PAUSE)
        self.losses += 1

    async def _stay_connected(self, tenant):
        while True:
            await _failure_of(self._session(tenant))
            await asyncio.sleep(PAUSE)

    async def _session(self, tenant):
        async def on_message(message):
            self._on_message(message.correlation_id, json.loads(message.body))
            with suppress(Exception):  # The channel has gone, and it will come again.
                await message.ack()

        url, lost = self._rabbit.url_for(tenant), asyncio.Event()
        async with await aio_pika.connect(url, timeout=10) as connection:
            channel = await connection.channel(on_return_raises=True)
            channel.close_callbacks.add(lambda *_: lost.set())
            # A classic queue may confirm a message a moment before it is on disk.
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


async def _failure_of(attempt):
    """In a task of its own, because aiormq reports some losses by cancelling the caller."""
    (outcome,) = await asyncio.gather(attempt, return_exceptions=True)
    return isinstance(outcome, BaseException)
