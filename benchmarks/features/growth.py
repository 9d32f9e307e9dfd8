"""At ten times the steps, payload, backlog and tenants, nothing may grow faster than the job."""

import asyncio
from functools import partial

from features import project
from features.comparing import LINEAR, NOISE
from harness import printer
from harness.callers import approval, each, expect
from harness.table import judged
from harness.witness import order, release, report


async def compare(figure, cost, size):
    """`cost(size)` gives figures by name."""
    small, large = await cost(size), await cost(10 * size)
    for name in small:
        judged(
            f"{figure.format(f'{size:,}; {10 * size:,}')}: {name}",
            f"{small[name]:,.1f}; {large[name]:,.1f}",
            LINEAR,
            large[name] <= 10 * NOISE * small[name],
        )


async def held_at_the_end(bench, tasks, calls, size):
    """Each task's cost. Memory is read while all are in their last call, before an approval."""
    async with bench.stage(project.configuration(bench)) as stage:
        await stage.succeed(order("look", 3), report(3))
        memory, stored = stage.megabytes(), await bench.redis_bytes()
        bench.witness.watch(lambda call: call.body["n"] == calls, holds=True)
        orders = [order("look", calls, size, then="pay") for _ in range(tasks)]
        with stage.usage() as working:
            parking = asyncio.gather(*map(stage.park, orders))
            held = await bench.witness.take(tasks)
            memory = stage.megabytes() - memory
            release(held)
            views = await parking
        stored = await bench.redis_bytes() - stored
        await bench.redis_at_rest()

        async def resume(view):
            await stage.caller("intervention").intervene(approval(view))
            expect((await stage.caller().rest(view["task_id"]))["output"], report(calls + 1))

        resuming = await stage.measure(views, resume)
    return {
        "CPU ms": 1000 * working.cpu / tasks,
        "CPU ms to approve and resume": 1000 * resuming.cpu / tasks,
        "worker KB": 1000 * memory / tasks,
        "Redis KB": stored / 1000 / tasks,
    }


async def queued(bench, tenants, tasks):
    """The cost of taking a backlog, and then of working it off."""
    names = ["default", *(f"tenant{number}" for number in range(1, tenants))]
    settings = {name: {"quotas": printer.QUOTAS, "max_running": 200} for name in names}
    config = printer.configuration(bench.world) | {"tenants": settings}
    async with bench.stage(config, "intake") as stage:
        empty = await bench.redis_bytes()
        with stage.usage() as taking:
            await each(
                range(tasks),
                lambda n: stage.caller(tenant=names[n % tenants]).submit(printer.task(n)),
            )
        stored = await bench.redis_bytes() - empty
        await stage.launch("worker")
        with stage.usage() as working:
            await stage.drain(tasks)
        for number, name in enumerate(names):
            await stage.expect_outputs(len(range(number, tasks, tenants)), name)
        return {
            "CPU s": taking.cpu + working.cpu,
            "worker MB": stage.megabytes(),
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
