"""Runs the long chaos run. The script `tests/chaos/run` starts this from a clone of HEAD."""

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
from chaos.fleet import STEADY, with_sentinel
from chaos.project import TENANTS
from chaos.report import report
from chaos.run import Run
from handrail.dev.servers import local_servers

REPLICAS = [
    *(service + STEADY for service in SERVICES),
    *("intake-1", "intervention-1", "worker-1", "worker-2", "worker-3"),
]
OVERTIME_SECONDS = 120  # Tasks and faults may still start this long after the planned end.
DRAIN_SECONDS = 120  # After that, open tasks have this long to finish.


@click.command(context_settings={"show_default": True})
@click.argument("directory", type=click.Path(path_type=Path, file_okay=False, resolve_path=True))
@click.option("--tasks", default=100_000, type=click.IntRange(1))
@click.option("--faults", default=1000, type=click.IntRange(0))
@click.option("--minutes", default=30.0, type=click.FloatRange(0, min_open=True))
@click.option(
    "--seed", default=lambda: random.randrange(10**6), type=int, help="By default random."
)
@click.option("--only", default="", metavar="REGEX", help="Inject only matching kinds of fault.")
@click.option(
    "--sentinel",
    type=click.IntRange(0, 1),
    help="Use Redis under Sentinel, with failovers, and wait for this many Redis replicas.",
)
@click.option("--patience", default=240, help="Seconds after which a task counts as stuck.")
def main(directory, tasks, faults, minutes, seed, only, sentinel, patience):
    """Run tasks while injecting faults, and keep the logs and the report in DIRECTORY."""
    known = list(FAULTS) if sentinel is None else under_sentinel()
    if not (names := [name for name in known if re.search(only, name)]):
        raise click.BadParameter(f"matches none of: {', '.join(known)}", param_hint="--only")
    # The callers lose their AMQP connections often, and aiormq would log each loss.
    logging.getLogger("aiormq").setLevel(logging.CRITICAL)
    print(f"Seed {seed}. Evidence: {directory}", flush=True)
    with ExitStack() as exits:
        servers = exits.enter_context(local_servers(directory / "servers", users=TENANTS))
        if sentinel is not None:
            servers = exits.enter_context(with_sentinel(servers, directory / "group", sentinel))
        run = Run(servers, directory, REPLICAS, seed, patience=patience)
        try:
            kinds = schedule(random.Random(seed), faults, names)
            # Avoid uvloop. It accepts one connection per loop iteration, so the ledger could
            # see a write late.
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
    """Spreads the tasks and the faults over `seconds`, and then makes the final checks."""
    async with run.started(), asyncio.TaskGroup() as group:
        end = time.time() + seconds + OVERTIME_SECONDS
        injecting = group.create_task(run.inject_all(kinds, seconds))
        printing = group.create_task(print_progress(run))
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds + OVERTIME_SECONDS + DRAIN_SECONDS):
                await run.load(
                    tasks / seconds,
                    lambda n: (n >= tasks and injecting.done()) or time.time() > end,
                )
        injecting.cancel()
        printing.cancel()
        for record in run.open.values():
            run.add_violation("accepted_means_finished", "it was still open at the end", record)
        await run.final_checks()


async def print_progress(run):
    while True:
        await asyncio.sleep(30)
        gc.freeze()  # A collection that walks the whole ledger would stall the model and the tools.
        minutes, ended = (time.time() - run.began) / 60, run.measurements.endings.total()
        print(
            f"{minutes:4.1f} min: {ended:,} ended, "
            f"{len(run.open):,} open, {run.faults.total():,} faults, "
            f"{len(run.violations)} violations",
            flush=True,
        )


main()
