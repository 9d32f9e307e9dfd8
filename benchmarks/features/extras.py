"""Measures what tracing adds to a task, and what a test of an agent costs."""

import asyncio
import io
import json
import time
from contextlib import redirect_stdout

from features.comparing import LINEAR, NOISE, cpu
from handrail import testing
from harness import printer
from harness.callers import expect
from harness.table import print_figure
from harness.workload import ANSWER


async def tracing(bench):
    count, costs, recorder = bench.size(1500), {}, bench.recorder
    exporting = {"OTEL_EXPORTER_OTLP_ENDPOINT": recorder.url, "OTEL_BSP_SCHEDULE_DELAY": "200"}
    sampling = {
        "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
        "OTEL_TRACES_SAMPLER_ARG": "0.01",
    }
    for state, env, allowed in (
        ("off", {"OTEL_SDK_DISABLED": "true"}, None),
        ("of 1% of tasks", exporting | sampling, 1.1),
        ("of every task", exporting, 1.5),
    ):
        async with bench.deploy(printer.configuration(bench.world), env=env) as deployment:
            recorder.exported.clear()
            await deployment.yardstick(bench.size(200))
            shares = (await deployment.yardstick(count)).per(count)
            if env is exporting:
                await asyncio.wait_for(recorder.exported.wait(), 30)
        costs[state] = sum(shares.values())
        verdict = (
            (f"at most {allowed}× off", costs[state] <= allowed * costs["off"]) if allowed else ()
        )
        print_figure(f"The yardstick with tracing {state}", cpu(shares), *verdict)


async def test_kit(bench):
    config = printer.configuration(bench.world)
    config["agents"]["printer"]["limits"] = {"steps": 1000}
    (file := bench.directory / "tested.yaml").write_text(json.dumps(config))

    async def cpu_ms(steps, count):
        script = [testing.calls("restart_printer", printer_id=str(n)) for n in range(steps)]
        began = time.process_time()
        for _ in range(count):
            result = await testing.run_async(
                "printer",
                "It is down.",
                config=file,
                model=[*script, testing.says(ANSWER)],
                tools={"restart_printer": "done"},
            )
            expect(result.output, ANSWER)
        return 1000 * (time.process_time() - began) / count

    with redirect_stdout(io.StringIO()):  # Each run prints its journal.
        await cpu_ms(1, 1)
        small, large = await cpu_ms(10, bench.size(20)), await cpu_ms(100, bench.size(5))
    print_figure("`handrail.testing`, 10 steps", f"{small:.1f} ms", "under 50 ms", small < 50)
    print_figure(
        "`handrail.testing`, 100 steps",
        f"{large:.1f} ms",
        LINEAR,
        large <= 10 * NOISE * small,
    )
