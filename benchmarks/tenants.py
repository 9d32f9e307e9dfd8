"""Measures fairness beside a backlog, and a rate quota over four workers."""

from bisect import bisect_left

from harness import printer
from harness.bench import command
from harness.callers import run_concurrently
from harness.table import print_figure

TOOL = "search_knowledge_base"  # The first that a task calls.
RATE = 50


def configuration(bench, tenants):
    config = printer.configuration(bench.world) | {"tenants": tenants}
    config["tools"][TOOL] |= {
        "http": {"url": f"{bench.recorder.url}/tools/{TOOL}"},
        "timeout": "1m",
    }
    return config


async def enqueue(deployment, tenant, count):
    await run_concurrently(map(printer.task, range(count)), deployment.caller(tenant=tenant).submit)


async def fairness(bench):
    """Counts a busy tenant's tasks that start while a quiet tenant's task is queued."""
    recorder, trials = bench.recorder, bench.size(20)
    backlog = bench.size(50_000, least=10 * trials)

    async def after(call):
        call.answer.set()
        return await recorder.calls.get()

    async with bench.deploy(
        configuration(bench, {"busy": {}, "quiet": {}}), "intake"
    ) as deployment:
        recorder.watch(lambda _: True, holds=True)
        await enqueue(deployment, "busy", backlog)
        await deployment.launch("worker --concurrency 1")
        call, counts = await recorder.calls.get(), []
        for _ in range(trials):
            await enqueue(deployment, "quiet", 1)
            counts.append(0)
            while (call := await after(call)).tenant == "busy":
                counts[-1] += 1
            # The quiet tenant has just had its share, so the busy one runs before the next trial.
            for _ in range(3):
                call = await after(call)
    figure = f"Tasks that start before a quiet tenant's, of {backlog:,} queued"
    print_figure(figure, max(counts), 0, not any(counts))


async def quota(bench):
    """Measures the most calls that the tool sees in one second, and the share of the rate used."""
    count = RATE * bench.size(15)
    config = configuration(bench, {"acme": {"quotas": {TOOL: f"{RATE}/second"}}})
    async with bench.deploy(config, "intake", *["worker"] * 4) as deployment:
        bench.recorder.watch(lambda _: True)
        await enqueue(deployment, "acme", count)
        times = [call.at for call in await bench.recorder.take(count)]
    peak = max(bisect_left(times, at + 1) - index for index, at in enumerate(times))
    figure = f"Most calls in any second at {RATE}/second, 4 workers"
    print_figure(figure, peak, f"at most {RATE}", peak <= RATE)
    # At the full rate, each call comes one second after the call RATE places before it.
    gaps = [later - earlier for earlier, later in zip(times, times[RATE:], strict=False)]
    share = len(gaps) / sum(gaps)
    print_figure("Share of that quota used", f"{share:.1%}", "at least 95%", share >= 0.95)


async def cost(bench):
    async def cpu_per_task(count):
        names, tasks = [f"tenant{number}" for number in range(count)], bench.size(2000)
        tenants = {name: {"api_keys": [f"the-key-of-{name}"], "max_running": 200} for name in names}
        async with bench.deploy(
            printer.configuration(bench.world) | {"tenants": tenants}
        ) as deployment:

            async def run(n):
                await deployment.succeed(printer.task(n), tenant=names[n % count])

            await run_concurrently(range(tasks // 5), run)
            return 1000 * (await deployment.measure(range(tasks), run)).cpu / tasks

    one, many = await cpu_per_task(1), await cpu_per_task(count := bench.size(1000))
    figure = f"CPU ms per task with 1 tenant; with {count:,}"
    print_figure(figure, f"{one:.2f}; {many:.2f}", "within 20%", many <= 1.2 * one)


if __name__ == "__main__":
    command(__doc__, cost, quota, fairness)()
