"""Measures DBOS on PostgreSQL. Its fastest form is used: in process, with no queue."""

import os

import uvloop
from dbos import DBOS

from engines.meter import measure
from harness import workload

URL = os.environ["POSTGRES_URL"] + "dbos"
DBOS(config={"name": "yardstick", "system_database_url": URL, "log_level": "ERROR"})


@DBOS.step()
async def model(messages):
    return await workload.call_model(messages)


@DBOS.step()
async def tool(call):
    return await workload.call_tool(call)


@DBOS.workflow()
async def agent(n):
    return await workload.agent_loop(n, model, tool)


async def main():
    DBOS.launch()
    await measure(agent)
    os._exit(0)


uvloop.run(main())
