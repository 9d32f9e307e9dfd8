"""The long run. `tests/chaos/run` starts it from a clone of its own."""

import asyncio
import gc
import logging
import random
import re
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import click

from chaos.faults import FAULTS, SERVICES, schedule, under_sentinel
from chaos.report import report
from chaos.run import Run
from chaos.stack import STEADY, with_sentinel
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
@click.option("--only", default="", metavar="REGEX", help="The kinds of fault to draw from.")
@click.option(
    "--sentinel",
    type=click.IntRange(0, 1),
    help="Use Redis under Sentinel, with failovers, and wait for so many replicas.",
)
@click.option("--patience", default=240, help="Seconds after which a task counts as stuck.")
def main(directory, tasks, faults, minutes, seed, only, sentinel, patience):
    """Put tasks through faults, and keep the evidence in DIRECTORY."""
    known = list(FAULTS) if sentinel is None else under_sentinel()
    if not (names := [name for name in known if re.search(only, name)]):
        raise click.BadParameter(f"matches none of: {', '.join(known)}", param_hint="--only")
    logging.getLogger("aiormq").setLevel(logging.CRITICAL)  # The callers' own reconnections.
    print(f"Seed {seed}. Evidence: {directory}", flush=True)
    with ExitStack() as exits:
        servers = exits.enter_context(local_servers(directory / "servers", users=TENANTS))
        if sentinel is not None:
            servers = exits.enter_context(with_sentinel(servers, directory / "group", sentinel))
        run = Run(servers, directory, REPLICAS, seed, patience=patience)
        try:
            kinds = schedule(random.Random(seed), faults, names)
            # Not uvloop, which accepts one connection a turn, and so could make a write late.
            asyncio.run(drive(run, tasks, kinds, minutes * 60))
        finally:
            if run.began:
                (directory / "report.txt").write_text(text := report(run) + "\n")
                print(text, end="")
    shortfall = len(run.ledger.records) < tasks or run.faults.total() < faults
    if shortfall:
        print("Time ran out before all the tasks and faults had started.")
    sys.exit(bool(run.violations or run.leaks or shortfall))


async def drive(run, tasks, kinds, seconds):
    async with run.started(), asyncio.TaskGroup() as group:
        end = time.time() + seconds + CATCHING_UP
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
