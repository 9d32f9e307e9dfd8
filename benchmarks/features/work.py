"""Measures the work of tasks: each kind of tool, limits, workflows and conversations."""

import uuid
from functools import partial

from features.project import deployed
from harness.callers import expect
from harness.recorder import final_answer, scripted_task

TOOLS = {
    "look": "an HTTP read",
    "hold": "an HTTP write",
    "cached": "a cached read",
    "masked": "a sensitive read",
    "awaited": "an async function",
    "blocking": "a blocking function",
    "isolated": "an isolated function",
    "mcp_read": "an MCP read, with its server",
    "mcp_write": "an MCP write, with its server",
}
LIMITS = {
    "rate": "rate quotas on the tool and the model",
    "concurrency": "a concurrency quota",
    "crowded": "a concurrency quota of 5, for which they queue",
    "budget": "a token budget",
}


async def three_calls(deployment, tool, tenant, size, count):
    async def run(_):
        task = scripted_task(tool, 3, size or 400) | {
            "agent": "masking" if tool == "masked" else "agent"
        }
        await deployment.succeed(task, final_answer(3), tenant)

    return await deployment.measure(range(count), run)


async def tools(bench):
    async with deployed(bench) as (deployment, compare):
        for tool, kind in TOOLS.items():
            cost, count = partial(three_calls, deployment, tool, "default"), 200
            if tool == "isolated":
                count = 40
            await compare.small_and_large(
                f"3 calls of {kind}, {{:,}} bytes each", cost, 5000, count
            )


async def limits(bench):
    async with deployed(bench) as (deployment, compare):
        for tenant, limit in LIMITS.items():
            await compare.once(
                f"3 calls under {limit}", partial(three_calls, deployment, "look", tenant)
            )


async def workflows(bench):
    async def counting(steps, count):
        task = {"agent": "counting", "input": {"up_to": steps}}
        return await deployment.measure(
            range(count), lambda _: deployment.succeed(task, {"total": steps})
        )

    async def asking(_, count):
        async def ask_and_answer(n):
            task_id = (await deployment.park({"agent": "asking", "input": {"up_to": n}}))["task_id"]
            await deployment.caller().request("POST", f"/v1/tasks/{task_id}/answers", {"answer": n})
            expect((await deployment.caller().rest(task_id))["output"], {"total": n})

        return await deployment.measure(range(count), ask_and_answer)

    async def conversing(turns, count):
        async def converse(_):
            conversation = {"conversation_id": uuid.uuid4().hex}
            for _ in range(turns):
                await deployment.succeed(scripted_task("look", 0) | conversation, final_answer(0))

        return await deployment.measure(range(count), converse)

    async with deployed(bench) as (deployment, compare):
        await compare.small_and_large("A workflow of {} writes and as many rules", counting, 5)
        await compare.once("A workflow's question, and its answer", asking)
        await compare.small_and_large("A conversation of {} turns", conversing, 3)
