"""Measures Handrail against its targets for latency, scale and start-up."""

import asyncio
import sys
import time
from pathlib import Path
from statistics import median, quantiles

from features.browsing import browse, fill
from handrail.dev.processes import Process
from harness import printer
from harness.bench import command
from harness.callers import approval, each, expect
from harness.programs import world
from harness.table import judged
from harness.usage import cpu_seconds, listed
from harness.witness import order, release, report
from harness.workload import ANSWER


async def steady_load(stage, rate, done):
    async with asyncio.TaskGroup() as group:
        while not done.is_set():
            group.create_task(stage.succeed(printer.task(0)))
            await asyncio.sleep(1 / rate)


async def approvals(bench):
    witness, count, done = bench.witness, bench.size(1000), asyncio.Event()
    rate, waits = bench.size(100), {"sent": [], "accepted": []}
    async with bench.stage(printer.with_approval(bench.world, witness.url)) as stage:
        views = await asyncio.gather(
            *(stage.park(printer.task(n, "careful")) for n in range(count))
        )
        alone = 1000 * median((await stage.yardstick(bench.size(200), width=1)).times)
        witness.watch(lambda _: True)
        load = asyncio.create_task(steady_load(stage, rate, done))
        for view in views:
            sent = time.perf_counter()
            expect(await stage.caller("intervention").intervene(approval(view)), {"applied": True})
            accepted, (call,) = time.perf_counter(), await witness.take(1)
            waits["sent"].append(1000 * (call.at - sent))
            waits["accepted"].append(1000 * (call.at - accepted))
            expect(call.task_id, view["task_id"])
            expect((await stage.caller().rest(call.task_id))["output"], ANSWER)
        done.set()
        await load
    for since, times in waits.items():
        p99 = quantiles(times, n=100, method="inclusive")[98]
        judged(
            f"Approval {since} to tool called, p99, beside {rate} tasks a second",
            f"{p99:.1f} ms (median {median(times):.1f})",
            f"at most 2× a lone task's {alone:.1f} ms",
            p99 <= 2 * alone,
        )


async def in_flight(bench):
    slots, memory, running = bench.size(5000), [], []
    count = slots * bench.size(2, least=1)
    with world(bench.directory, model_latency=1) as slow:
        async with bench.stage(printer.configuration(slow), "intake") as stage:

            async def glance():
                memory.append(stage.megabytes())
                running.append(await stage.metric("handrail_tasks_running"))

            await each(map(printer.task, range(count)), stage.caller().submit)
            await stage.launch(f"worker --concurrency {slots}")
            with stage.usage() as usage:
                await stage.drain(count, glance)
            await stage.expect_outputs(count)
            lost = await stage.metric("handrail_leases_lost_total")
    figure = f"{slots:,} in flight on one worker, model latency 1 s"
    judged(f"{figure}: most at once", f"{max(running):,.0f}", "all", max(running) == slots)
    judged(f"{figure}: memory", f"{max(memory):.0f} MB", "under 400 MB", max(memory) < 400)
    judged(f"{figure}: leases lost", f"{lost:.0f}", "none", not lost)
    judged(f"{figure}: CPU ms per task", listed(usage.per(count)))


async def parked(bench):
    count, batch = bench.size(100_000), bench.size(1500)
    async with bench.stage(printer.with_approval(bench.world, bench.world)) as stage:

        async def active():
            """Seconds on the clock, and of CPU."""
            runs = [await stage.yardstick(batch) for _ in range(3)]
            return median(u.seconds for u in runs), median(u.cpu for u in runs)

        await stage.yardstick(batch)
        before = await active()
        memory, stored = stage.megabytes(), await bench.redis_bytes()
        await fill(stage, count)
        size = (await bench.redis_bytes() - stored) / count / 1000
        growth, figure = stage.megabytes() - memory, f"{count:,} parked"
        judged(f"{figure}: worker memory", f"{growth:+.1f} MB", "none (5 MB)", growth < 5)
        judged(f"{figure}: Redis, each", f"{size:.1f} KB", "under 8 KB", size < 8)
        await bench.redis_at_rest()
        with stage.usage() as idle:
            await asyncio.sleep(10 * bench.scale**0.5)
        share = idle.cpu / idle.seconds
        measured = f"{share:.1%} of a core (ms a second: {listed(idle.per(idle.seconds))})"
        judged(f"{figure}: idle CPU", measured, "under 2%", share < 0.02)
        speed, thrift = (then / now for then, now in zip(before, await active(), strict=True))
        measured = f"{speed:.0%} ({thrift:.0%} by CPU)"
        judged(f"{figure}: speed of active tasks", measured, "at least 90%", speed >= 0.9)
        await browse(bench, stage, count)


async def long_task(bench):
    """Tasks are held together at the edges of two stretches, and the stretches are measured."""
    witness, tasks, late = bench.witness, bench.size(60), bench.size(500, least=30)
    stretches = [(2, 9), (late - 20, late + 20)]
    edges, last = [edge for stretch in stretches for edge in stretch], late + 20
    config = {
        "models": {"default": witness.model(context_tokens=4096)},
        "tools": witness.tool("look", timeout="5m"),
        "agents": {"agent": {"tools": ["look"], "limits": {"steps": last + 2}}},
    }
    async with bench.stage(config) as stage:
        await stage.succeed(order("look", 30), report(30))
        witness.watch(lambda call: call.body["n"] in edges, holds=True)
        costs = []
        runs = asyncio.gather(
            *(stage.succeed(order("look", last), report(last)) for _ in range(tasks))
        )
        for start, end in stretches:
            held = await witness.take(tasks)
            with stage.usage() as usage:
                release(held)
                held = await witness.take(tasks)
            release(held)
            costs.append(1000 * usage.cpu / tasks / (end - start))
        await runs
    early, later = costs
    figure = f"CPU ms of step 5; of step {late}, in a context of 4,096 tokens"
    judged(figure, f"{early:.2f}; {later:.2f}", "at most 1.5×", later <= 1.5 * early)


async def workers(bench):
    slots, rounds, rates = bench.size(20), bench.size(8, least=1), {}
    with world(bench.directory, model_latency=0.25) as slow:
        async with bench.stage(printer.configuration(slow), "intake") as stage:
            for count in (1, 2, 4, 8)[: bench.size(4)]:
                more = count - max(rates, default=0)
                await stage.launch(*[f"worker --concurrency {slots}"] * more)
                tasks = count * slots * rounds
                rates[count] = tasks / (await stage.yardstick(tasks, 2 * count * slots)).seconds
    for count, rate in rates.items():
        share = rate / rates[1] / count
        measured = f"{rate:.1f} tasks/s, {share:.0%} of linear"
        judged(
            f"{count} × {slots} slots, model latency 0.25 s", measured, "at least 90%", share >= 0.9
        )


async def start_up(bench):
    helps, starts, cpu = [], [], []
    program = Path(sys.executable).with_name("handrail")
    async with bench.stage(printer.configuration(bench.world), "intake") as stage:
        for _ in range(bench.size(5, least=1)):
            began = time.perf_counter()
            Process([program, "--help"], log=bench.directory / "help.log").finish()
            helps.append(time.perf_counter() - began)
            began = time.perf_counter()
            worker = stage.fleet.launch("worker").wait_until_ready().process
            starts.append(time.perf_counter() - began)
            cpu.append(cpu_seconds(worker.pid))
            await stage.succeed(printer.task(0))
            worker.stop()
    shown, ready, used = map(median, (helps, starts, cpu))
    judged("`handrail --help`", f"{shown:.2f} s", "under 0.2 s", shown < 0.2)
    judged("A worker ready", f"{ready:.2f} s ({used:.2f} s of CPU)", "under 1.5 s", ready < 1.5)


if __name__ == "__main__":
    command(__doc__, approvals, in_flight, parked, long_task, workers, start_up)()
