"""The long run. `tests/chaos/run` starts it from a clone of its own."""

import asyncio
import gc
import logging
import random
import sys
import time
from contextlib import suppress
from pathlib import Path

import click
import uvloop

from chaos.faults import SERVICES, schedule
from chaos.report import report
from chaos.run import Run
from chaos.stack import STEADY
from chaos.stories import TENANTS
from handrail.dev.servers import local_servers

REPLICAS = [
    *(service + STEADY for service in SERVICES),
    *("intake-1", "intervention-1", "worker-1", "worker-2", "worker-3"),
]
CATCHING_UP = 120  # Seconds past the plan for which tasks and faults may still start.
DRAINING = 120


@click.command(context_settings={"show_default": True})
@click.argument("directory", type=click.Path(path_type=Path, file_okay=False, resolve_path=True))
@click.option("--tasks", default=100_000, type=click.IntRange(1))
@click.option("--faults", default=1000, type=click.IntRange(0))
@click.option("--minutes", default=30.0, type=click.FloatRange(0, min_open=True))
@click.option(
    "--seed", default=lambda: random.randrange(10**6), type=int, help="By default random."
)
def main(directory, tasks, faults, minutes, seed):
    """Put tasks through faults, and keep the evidence in DIRECTORY."""
    logging.getLogger("aiormq").setLevel(logging.CRITICAL)  # The callers' own reconnections.
    print(f"Seed {seed}. Evidence: {directory}", flush=True)
    with local_servers(directory / "servers", users=TENANTS) as servers:
        run = Run(servers, directory, REPLICAS, seed)
        try:
            uvloop.run(drive(run, tasks, faults, minutes * 60))
        finally:
            (directory / "report.txt").write_text(text := report(run) + "\n")
            print(text, end="")
    shortfall = len(run.ledger.records) < tasks or run.faults.total() < faults
    if shortfall:
        print("Time ran out before all the tasks and faults had started.")
    sys.exit(bool(run.violations or run.leaks or shortfall))


async def drive(run, tasks, faults, seconds):
    async with run.started(), asyncio.TaskGroup() as group:
        kinds, end = schedule(random.Random(run.seed), faults), time.time() + seconds + CATCHING_UP
        striking = group.create_task(run.strike_in_turn(kinds, seconds))
        telling = group.create_task(tell_progress(run))
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds + CATCHING_UP + DRAINING):
                await run.load(
                    tasks / seconds, lambda n: (n >= tasks and striking.done()) or time.time() > end
                )
        striking.cancel()
        telling.cancel()
        for record in run.open.values():
            run.violate("accepted_means_finished", "it was still open at the end", record)
        await run.conclude()


async def tell_progress(run):
    while True:
        await asyncio.sleep(30)
        gc.freeze()  # Walking the whole ledger would stall the outside world.
        print(
            f"{(time.time() - run.began) / 60:4.1f} min: {run.figures.endings.total():,} ended, "
            f"{len(run.open):,} open, {run.faults.total():,} faults, "
            f"{len(run.violations)} violations",
            flush=True,
        )


main()
