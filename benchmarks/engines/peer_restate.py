"""Measures Restate. `app` is the service, and running this file registers and calls it."""

import os

import aiohttp
import restate
import uvloop

from engines.meter import measure
from harness import workload

service = restate.Service("agent")


@service.handler()
async def run(ctx: restate.Context, n: int) -> str:
    return await workload.agent_loop(
        n,
        lambda messages: ctx.run_typed("model", workload.call_model, messages=messages),
        lambda call: ctx.run_typed("tool", workload.call_tool, call=call),
    )


app = restate.app([service])


async def main():
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        deployment = {"uri": os.environ["SERVICE_URL"], "force": True}
        (
            await http.post(os.environ["ADMIN_URL"] + "/deployments", json=deployment)
        ).raise_for_status()

        ingress = os.environ["INGRESS_URL"] + "/agent/run"

        async def submit(n):
            async with http.post(ingress, json=n) as reply:
                return await reply.json()

        await measure(submit)


if __name__ == "__main__":
    uvloop.run(main())
