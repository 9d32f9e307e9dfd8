"""Checks that costs grow at most linearly with the steps, the payload, the backlog and tenants."""

import asyncio
from functools import partial

from features import project
from features.comparing import LINEAR, NOISE
from harness import printer
from harness.callers import approval, expect, run_concurrently
from harness.recorder import final_answer, release, scripted_task
from harness.table import print_figure


async def compare(figure, cost, size):
    """Compares `cost(size)` with `cost(10 * size)`. Each is a dict of figures by name."""
    small, large = await cost(size), await cost(10 * size)
    for name in small:
        print_figure(
            f"{figure.format(f'{size:,}; {10 * size:,}')}: {name}",
            f"{small[name]:,.1f}; {large[name]:,.1f}",
            LINEAR,
            large[name] <= 10 * NOISE * small[name],
        )


async def held_at_the_end(bench, tasks, calls, size):
    """Returns the cost per task of making `calls` calls and then waiting for an approval.

    The worker's memory is read while every task is held in its last call before the approval.
    """
    async with bench.deploy(project.configuration(bench)) as deployment:
        await deployment.succeed(scripted_task("look", 3), final_answer(3))
        memory, stored = deployment.megabytes(), await bench.redis_bytes()
        bench.recorder.watch(lambda call: call.body["n"] == calls, holds=True)
        scripted_tasks = [scripted_task("look", calls, size, then="pay") for _ in range(tasks)]
        with deployment.usage() as working:
            parking = asyncio.gather(*map(deployment.park, scripted_tasks))
            held = await bench.recorder.take(tasks)
            memory = deployment.megabytes() - memory
            release(held)
            views = await parking
        stored = await bench.redis_bytes() - stored
        await bench.redis_at_rest()

        async def resume(view):
            await deployment.caller("intervention").intervene(approval(view))
            expect(
                (await deployment.caller().rest(view["task_id"]))["output"], final_answer(calls + 1)
            )

        resuming = await deployment.measure(views, resume)
    return {
        "CPU ms": 1000 * working.cpu / tasks,
        "CPU ms to approve and resume": 1000 * resuming.cpu / tasks,
        "worker KB": 1000 * memory / tasks,
        "Redis KB": stored / 1000 / tasks,
    }


async def queued(bench, tenants, tasks):
    """Returns the cost of accepting a backlog of tasks, and then of running them all."""
    names = ["default", *(f"tenant{number}" for number in range(1, tenants))]
    settings = {name: {"quotas": printer.QUOTAS, "max_running": 200} for name in names}
    config = printer.configuration(bench.world) | {"tenants": settings}
    async with bench.deploy(config, "intake") as deployment:
        empty = await bench.redis_bytes()
        with deployment.usage() as taking:
            await run_concurrently(
                range(tasks),
                lambda n: deployment.caller(tenant=names[n % tenants]).submit(printer.task(n)),
            )
        stored = await bench.redis_bytes() - empty
        await deployment.launch("worker")
        with deployment.usage() as working:
            await deployment.drain(tasks)
        for number, name in enumerate(names):
            await deployment.expect_outputs(len(range(number, tasks, tenants)), name)
        return {
            "CPU s": taking.cpu + working.cpu,
            "worker MB": deployment.megabytes(),
            "Redis KB while queued": stored / 1000,
        }


async def more_steps(bench):
    async def cost(steps):
        return await held_at_the_end(bench, bench.size(20), steps, 400)

    await compare("A task of {} steps", cost, bench.size(50))


async def more_payload(bench):
    cost = partial(held_at_the_end, bench, bench.size(30), 3)
    await compare("A task with 3 results of {} bytes", cost, bench.size(50_000))


async def more_backlog(bench):
    await compare("A backlog of {} tasks", partial(queued, bench, 1), bench.size(1000))


async def more_tenants(bench):
    await compare("{} tenants of 5 tasks each", lambda n: queued(bench, n, 5 * n), bench.size(100))
