"""The floor: the bare I/O that the design needs, with no product around it.

One confirmed message in, one fenced Redis append per step, one confirmed message out.
CLIENT=httpx calls the model and the tools through httpx instead of aiohttp.
"""

import asyncio
import os
import uuid

import aio_pika
import httpx
import orjson
import redis.asyncio as redis
import uvloop

from engines.meter import measure
from harness import workload

APPEND = """
if tonumber(redis.call('HGET', KEYS[1], 'version') or 0) ~= tonumber(ARGV[1]) then return 0 end
redis.call('HSET', KEYS[1], 'version', ARGV[1] + 1)
return redis.call('RPUSH', KEYS[2], ARGV[2])
"""


def use_httpx():
    client = httpx.AsyncClient(
        limits=httpx.Limits(max_connections=5000, max_keepalive_connections=5000)
    )

    async def post(path, body):
        return orjson.loads(
            (await client.post(workload.BASE + path, content=orjson.dumps(body))).content
        )

    workload.post = post


async def main():
    if os.environ.get("CLIENT") == "httpx":
        use_httpx()
    loop = asyncio.get_running_loop()
    store = redis.from_url(os.environ["HANDRAIL_REDIS_URL"], max_connections=5000)
    sha = await store.script_load(APPEND)
    pending, flushes = [], set()

    async def flush():
        batch, pending[:] = pending[:], []
        pipe = store.pipeline(transaction=False)
        for args, _ in batch:
            pipe.evalsha(sha, 2, *args)
        for (_, future), result in zip(batch, await pipe.execute(), strict=True):
            future.set_result(result)

    async def append(run, version, event):
        args = (f"floor:{run}", f"floor:{run}:log", version, orjson.dumps(event))
        pending.append((args, future := loop.create_future()))
        if len(pending) == 1:
            flushes.add(task := loop.create_task(flush()))
            task.add_done_callback(flushes.discard)
        return await future

    connection = await aio_pika.connect(os.environ["HANDRAIL_AMQP_URL"])
    channel = await connection.channel()
    await channel.set_qos(2000)
    tasks, results = [
        await channel.declare_queue(
            f"floor.{name}", durable=True, arguments={"x-queue-type": "quorum"}
        )
        for name in ("tasks", "results")
    ]

    async def publish(queue, body):
        message = aio_pika.Message(
            orjson.dumps(body), delivery_mode=aio_pika.DeliveryMode.PERSISTENT
        )
        await channel.default_exchange.publish(message, queue.name)

    async def work(message):
        task = orjson.loads(message.body)
        versions = iter(range(100))

        async def durable(step):
            result = await step
            if not await append(task["id"], next(versions), result):
                raise RuntimeError("fenced out")
            return result

        await append(task["id"], next(versions), task)
        answer = await workload.agent_loop(
            task["n"],
            lambda m: durable(workload.call_model(m)),
            lambda c: durable(workload.call_tool(c)),
        )
        await publish(results, {"id": task["id"], "answer": answer})
        await message.ack()

    waiting = {}

    async def collect(message):
        result = orjson.loads(message.body)
        if future := waiting.pop(result["id"], None):
            future.set_result(result["answer"])

    await tasks.consume(work)
    await results.consume(collect, no_ack=True)

    async def submit(n):
        waiting[task_id := uuid.uuid4().hex] = future = loop.create_future()
        await publish(tasks, {"id": task_id, "n": n})
        return await future

    await measure(submit)
    os._exit(0)


uvloop.run(main())
