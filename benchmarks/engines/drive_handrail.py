"""Drives a running Handrail as its callers would. Its argument is `http` or `amqp`."""

import os
import sys

import uvloop

from engines.meter import measure
from harness import printer
from harness.callers import AmqpCaller, HttpCaller, session


async def through(caller):
    async def run(n):
        return (await caller.run(printer.task(n)))["output"]

    await measure(run)


async def over_http():
    async with session() as http:
        await through(HttpCaller(http, os.environ["HANDRAIL_URL"], os.environ["HANDRAIL_API_KEY"]))


async def over_amqp():
    async with AmqpCaller.connect(os.environ["HANDRAIL_AMQP_URL"], "handrail") as caller:
        await through(caller)


uvloop.run({"http": over_http, "amqp": over_amqp}[sys.argv[1]]())
