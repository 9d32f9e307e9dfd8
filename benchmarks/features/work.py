"""What tasks do: tools of each kind, limits, workflows and conversations."""

import uuid
from functools import partial

from features.project import staged
from harness.callers import expect
from harness.witness import order, report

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


async def three_calls(stage, tool, tenant, size, count):
    async def run(_):
        task = order(tool, 3, size or 400) | {"agent": "discreet" if tool == "masked" else "agent"}
        await stage.succeed(task, report(3), tenant)

    return await stage.measure(range(count), run)


async def tools(bench):
    async with staged(bench) as (stage, compare):
        for tool, kind in TOOLS.items():
            cost, count = partial(three_calls, stage, tool, "default"), 200
            if tool == "isolated":
                count = 40
            await compare.small_and_large(
                f"3 calls of {kind}, {{:,}} bytes each", cost, 5000, count
            )


async def limits(bench):
    async with staged(bench) as (stage, compare):
        for tenant, limit in LIMITS.items():
            await compare.once(
                f"3 calls under {limit}", partial(three_calls, stage, "look", tenant)
            )


async def workflows(bench):
    async def counting(steps, count):
        task = {"agent": "counting", "input": {"up_to": steps}}
        return await stage.measure(range(count), lambda _: stage.succeed(task, {"total": steps}))

    async def asking(_, count):
        async def ask_and_answer(n):
            task_id = (await stage.park({"agent": "asking", "input": {"up_to": n}}))["task_id"]
            await stage.caller().request("POST", f"/v1/tasks/{task_id}/answers", {"answer": n})
            expect((await stage.caller().rest(task_id))["output"], {"total": n})

        return await stage.measure(range(count), ask_and_answer)

    async def conversing(turns, count):
        async def converse(_):
            conversation = {"conversation_id": uuid.uuid4().hex}
            for _ in range(turns):
                await stage.succeed(order("look", 0) | conversation, report(0))

        return await stage.measure(range(count), converse)

    async with staged(bench) as (stage, compare):
        await compare.small_and_large("A workflow of {} writes and as many rules", counting, 5)
        await compare.once("A workflow's question, and its answer", asking)
        await compare.small_and_large("A conversation of {} turns", conversing, 3)
