"""Calls Handrail over plain HTTP and AMQP, as another system would, without Handrail's client."""

import asyncio
import time
import uuid
from contextlib import asynccontextmanager

import aio_pika
import aiohttp
import orjson

FINAL = ("succeeded", "failed", "aborted")


class WrongResult(Exception):
    """A task did not do what it should, so the figures that were measured are worthless."""


def expect(found, wanted, about=""):
    if found != wanted:
        raise WrongResult(f"expected {wanted!r:.300}, and found {found!r:.300}. {about!s:.1000}")


async def run_concurrently(items, action, concurrency=100):
    """Awaits `action` for every item, several at a time. Returns the seconds that each took."""
    items, times = iter(items), []

    async def client():
        for item in items:
            began = time.perf_counter()
            await action(item)
            times.append(time.perf_counter() - began)

    await asyncio.gather(*(client() for _ in range(concurrency)))
    return times


def approval(view):
    (request,) = view["requests"]
    decision = {"intervention_type": "confirm", "decision": "approve", "approver_id": "alice"}
    return {"task_id": view["task_id"], "request_id": request["request_id"]} | decision


def session():
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))


class HttpCaller:
    def __init__(self, http, url, key):
        self.http, self.url, self.headers = http, url, {"Authorization": f"Bearer {key}"}

    async def request(self, method, path, body=None):
        async with self.http.request(
            method, self.url + path, json=body, headers=self.headers
        ) as reply:
            content = await reply.read()
        expect(reply.ok, True, content)
        return orjson.loads(content) if reply.content_type == "application/json" else content

    async def get(self, path):
        return await self.request("GET", path)

    async def submit(self, task):
        return await self.request("POST", "/v1/tasks", task)

    async def run(self, task):
        """Submits a task, and returns its view once it ends or needs a person."""
        return await self._at_rest(await self.request("POST", "/v1/tasks?wait=60", task))

    async def rest(self, task_id):
        return await self._at_rest(await self.get(f"/v1/tasks/{task_id}?wait=60"))

    async def intervene(self, message):
        return await self.request("POST", f"/v1/tasks/{message['task_id']}/interventions", message)

    async def _at_rest(self, view):
        is_busy = view["status"] not in FINAL and not view["requests"]
        return await self.rest(view["task_id"]) if is_busy else view


class AmqpCaller:
    """Publishes persistently, with confirms, and waits for the reply."""

    @classmethod
    @asynccontextmanager
    async def connect(cls, url, namespace):
        async with await aio_pika.connect(url) as connection:
            self, channel = cls(), await connection.channel()
            self._user = connection.url.user
            self._waiting, self._replies = {}, await channel.declare_queue(exclusive=True)
            self._exchanges = {
                name: await channel.get_exchange(f"{namespace}.{name}")
                for name in ("tasks", "interventions")
            }
            await self._replies.consume(self._collect, no_ack=True)
            yield self

    async def run(self, task):
        return await self._ask("tasks", task)

    async def intervene(self, message):
        return await self._ask("interventions", message)

    async def _ask(self, exchange, body):
        name = uuid.uuid4().hex
        self._waiting[name] = reply = asyncio.get_running_loop().create_future()
        message = aio_pika.Message(
            orjson.dumps({"tenant": "default"} | body),
            user_id=self._user,
            message_id=name,
            correlation_id=name,
            reply_to=self._replies.name,
            delivery_mode=aio_pika.DeliveryMode.PERSISTENT,
        )
        await self._exchanges[exchange].publish(message, "benchmark")
        return await reply

    async def _collect(self, message):
        if reply := self._waiting.pop(message.correlation_id, None):
            reply.set_result(orjson.loads(message.body))
