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
from harness.callers import approval, expect, run_concurrently
from harness.programs import world
from harness.recorder import final_answer, release, scripted_task
from harness.table import print_figure
from harness.usage import cpu_seconds, format_cpu
from harness.workload import ANSWER


async def steady_load(deployment, rate, done):
    async with asyncio.TaskGroup() as group:
        while not done.is_set():
            group.create_task(deployment.succeed(printer.task(0)))
            await asyncio.sleep(1 / rate)


async def approvals(bench):
    recorder, count, done = bench.recorder, bench.size(1000), asyncio.Event()
    rate, waits = bench.size(100), {"sent": [], "accepted": []}
    async with bench.deploy(printer.with_approval(bench.world, recorder.url)) as deployment:
        views = await asyncio.gather(
            *(deployment.park(printer.task(n, "careful")) for n in range(count))
        )
        alone = 1000 * median((await deployment.yardstick(bench.size(200), concurrency=1)).times)
        recorder.watch(lambda _: True)
        load = asyncio.create_task(steady_load(deployment, rate, done))
        for view in views:
            sent = time.perf_counter()
            expect(
                await deployment.caller("intervention").intervene(approval(view)), {"applied": True}
            )
            accepted, (call,) = time.perf_counter(), await recorder.take(1)
            waits["sent"].append(1000 * (call.at - sent))
            waits["accepted"].append(1000 * (call.at - accepted))
            expect(call.task_id, view["task_id"])
            expect((await deployment.caller().rest(call.task_id))["output"], ANSWER)
        done.set()
        await load
    for since, times in waits.items():
        p99 = quantiles(times, n=100, method="inclusive")[98]
        print_figure(
            f"Approval {since} to tool called, p99, beside {rate} tasks a second",
            f"{p99:.1f} ms (median {median(times):.1f})",
            f"at most 2× a lone task's {alone:.1f} ms",
            p99 <= 2 * alone,
        )


async def in_flight(bench):
    slots, memory, running = bench.size(5000), [], []
    count = slots * bench.size(2, least=1)
    with world(bench.directory, model_latency=1) as slow:
        async with bench.deploy(printer.configuration(slow), "intake") as deployment:

            async def on_poll():
                memory.append(deployment.megabytes())
                running.append(await deployment.metric("handrail_tasks_running"))

            await run_concurrently(map(printer.task, range(count)), deployment.caller().submit)
            await deployment.launch(f"worker --concurrency {slots}")
            with deployment.usage() as usage:
                await deployment.drain(count, on_poll)
            await deployment.expect_outputs(count)
            lost = await deployment.metric("handrail_leases_lost_total")
    figure = f"{slots:,} in flight on one worker, model latency 1 s"
    print_figure(f"{figure}: most at once", f"{max(running):,.0f}", "all", max(running) == slots)
    print_figure(f"{figure}: memory", f"{max(memory):.0f} MB", "under 400 MB", max(memory) < 400)
    print_figure(f"{figure}: leases lost", f"{lost:.0f}", "none", not lost)
    print_figure(f"{figure}: CPU ms per task", format_cpu(usage.per(count)))


async def parked(bench):
    count, batch = bench.size(100_000), bench.size(1500)
    async with bench.deploy(printer.with_approval(bench.world, bench.world)) as deployment:

        async def active():
            """Returns the median clock time and CPU time of a batch of tasks."""
            runs = [await deployment.yardstick(batch) for _ in range(3)]
            return median(u.seconds for u in runs), median(u.cpu for u in runs)

        await deployment.yardstick(batch)
        before = await active()
        memory, stored = deployment.megabytes(), await bench.redis_bytes()
        await fill(deployment, count)
        size = (await bench.redis_bytes() - stored) / count / 1000
        growth, figure = deployment.megabytes() - memory, f"{count:,} parked"
        print_figure(f"{figure}: worker memory", f"{growth:+.1f} MB", "none (5 MB)", growth < 5)
        print_figure(f"{figure}: Redis, each", f"{size:.1f} KB", "under 8 KB", size < 8)
        await bench.redis_at_rest()
        with deployment.usage() as idle:
            await asyncio.sleep(10 * bench.scale**0.5)
        share = idle.cpu / idle.seconds
        measured = f"{share:.1%} of a core (ms a second: {format_cpu(idle.per(idle.seconds))})"
        print_figure(f"{figure}: idle CPU", measured, "under 2%", share < 0.02)
        speed, by_cpu = (then / now for then, now in zip(before, await active(), strict=True))
        measured = f"{speed:.0%} ({by_cpu:.0%} by CPU)"
        print_figure(f"{figure}: speed of active tasks", measured, "at least 90%", speed >= 0.9)
        await browse(bench, deployment, count)


async def long_task(bench):
    """Compares the cost of early and late steps of long tasks.

    All tasks are held at the start and end of each stretch of steps, so that only it is measured.
    """
    recorder, tasks, late = bench.recorder, bench.size(60), bench.size(500, least=30)
    stretches = [(2, 9), (late - 20, late + 20)]
    edges, last = [edge for stretch in stretches for edge in stretch], late + 20
    config = {
        "models": {"default": recorder.model(context_tokens=4096)},
        "tools": recorder.tool("look", timeout="5m"),
        "agents": {"agent": {"tools": ["look"], "limits": {"steps": last + 2}}},
    }
    async with bench.deploy(config) as deployment:
        await deployment.succeed(scripted_task("look", 30), final_answer(30))
        recorder.watch(lambda call: call.body["n"] in edges, holds=True)
        costs = []
        runs = asyncio.gather(
            *(
                deployment.succeed(scripted_task("look", last), final_answer(last))
                for _ in range(tasks)
            )
        )
        for start, end in stretches:
            held = await recorder.take(tasks)
            with deployment.usage() as usage:
                release(held)
                held = await recorder.take(tasks)
            release(held)
            costs.append(1000 * usage.cpu / tasks / (end - start))
        await runs
    early, later = costs
    figure = f"CPU ms of step 5; of step {late}, in a context of 4,096 tokens"
    print_figure(figure, f"{early:.2f}; {later:.2f}", "at most 1.5×", later <= 1.5 * early)


async def workers(bench):
    slots, rounds, rates = bench.size(20), bench.size(8, least=1), {}
    with world(bench.directory, model_latency=0.25) as slow:
        async with bench.deploy(printer.configuration(slow), "intake") as deployment:
            for count in (1, 2, 4, 8)[: bench.size(4)]:
                more = count - max(rates, default=0)
                await deployment.launch(*[f"worker --concurrency {slots}"] * more)
                tasks = count * slots * rounds
                rates[count] = (
                    tasks / (await deployment.yardstick(tasks, 2 * count * slots)).seconds
                )
    for count, rate in rates.items():
        share = rate / rates[1] / count
        measured = f"{rate:.1f} tasks/s, {share:.0%} of linear"
        print_figure(
            f"{count} × {slots} slots, model latency 0.25 s", measured, "at least 90%", share >= 0.9
        )


async def start_up(bench):
    helps, starts, cpu = [], [], []
    program = Path(sys.executable).with_name("handrail")
    async with bench.deploy(printer.configuration(bench.world), "intake") as deployment:
        for _ in range(bench.size(5, least=1)):
            began = time.perf_counter()
            Process([program, "--help"], log=bench.directory / "help.log").finish()
            helps.append(time.perf_counter() - began)
            began = time.perf_counter()
            worker = deployment.fleet.launch("worker").wait_until_ready().process
            starts.append(time.perf_counter() - began)
            cpu.append(cpu_seconds(worker.pid))
            await deployment.succeed(printer.task(0))
            worker.stop()
    shown, ready, used = map(median, (helps, starts, cpu))
    print_figure("`handrail --help`", f"{shown:.2f} s", "under 0.2 s", shown < 0.2)
    print_figure(
        "A worker ready", f"{ready:.2f} s ({used:.2f} s of CPU)", "under 1.5 s", ready < 1.5
    )


if __name__ == "__main__":
    command(__doc__, approvals, in_flight, parked, long_task, workers, start_up)()
