"""Drives a running Handrail as its callers would. Usage: drive_handrail.py http|amqp"""

import asyncio
import os
import sys
import uuid

import aio_pika
import aiohttp
import orjson
import uvloop

import workload
from meter import measure


def task(n):
    return {
        "task_id": uuid.uuid4().hex,
        "agent": "printer",
        "input": workload.opening(n)[1]["content"],
    }


async def over_http():
    url = os.environ["HANDRAIL_URL"] + "/v1/tasks?wait=60"
    headers = {"Authorization": f"Bearer {os.environ['HANDRAIL_API_KEY']}"}
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), headers=headers
    ) as http:

        async def submit(n):
            async with http.post(url, json=task(n)) as reply:
                return (await reply.json())["output"]

        await measure(submit)


async def over_amqp():
    async with await aio_pika.connect(os.environ["HANDRAIL_AMQP_URL"]) as connection:
        channel, waiting = await connection.channel(), {}
        entrance = await channel.get_exchange("handrail.tasks")
        replies = await channel.declare_queue(exclusive=True)

        async def collect(message):
            view = orjson.loads(message.body)
            if future := waiting.pop(view["task_id"], None):
                future.set_result(view["output"])

        async def submit(n):
            body = task(n)
            waiting[body["task_id"]] = future = asyncio.get_running_loop().create_future()
            persistent = aio_pika.DeliveryMode.PERSISTENT
            message = aio_pika.Message(
                orjson.dumps(body), reply_to=replies.name, delivery_mode=persistent
            )
            await entrance.publish(message, "printer")
            return await future

        await replies.consume(collect, no_ack=True)
        await measure(submit)


uvloop.run({"http": over_http, "amqp": over_amqp}[sys.argv[1]]())
