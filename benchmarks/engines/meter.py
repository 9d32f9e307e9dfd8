"""Times the yardstick task on one engine, and prints the figures as a line of JSON."""

import json
import os
import statistics
import time
from itertools import count, takewhile

from harness import workload
from harness.callers import expect, run_concurrently
from harness.usage import Usage


async def measure(run_task):
    """`run_task(n)` submits one task and returns its answer."""
    pids, seconds = json.loads(os.environ["CHARGED_PIDS"]), float(os.environ["BATCH_SECONDS"])
    numbers = count()

    async def checked(n):
        expect(await run_task(n), workload.ANSWER)

    async def batch(seconds, concurrency):
        end = time.monotonic() + seconds
        return await run_concurrently(
            takewhile(lambda _: time.monotonic() < end, numbers), checked, concurrency
        )

    warming = await batch(seconds / 5, workload.CONCURRENCY)
    alone = await batch(seconds / 5, 1)
    with Usage(pids, with_caller=True) as usage:
        tasks = len(await batch(seconds, workload.CONCURRENCY))
    calls = len(workload.TOOLS) * (len(warming) + len(alone) + tasks)
    expect(await workload.post("/count", {}), calls, "This is the number of tool calls.")
    figures = {
        "rate": tasks / usage.seconds,
        "cpu": 1000 * usage.cpu / tasks,
        "alone": 1000 * statistics.median(alone),
        "by_process": usage.per(tasks),
    }
    print(json.dumps(figures), flush=True)
