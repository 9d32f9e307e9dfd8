"""Runs the yardstick task through each engine in turn, several times, and compares them."""

import statistics
import tempfile
from pathlib import Path

import click

from engines.launch import ENGINES
from harness.programs import world
from harness.table import header, print_figure, row, targets_header
from harness.usage import format_cpu

FIGURES = {"cpu": "CPU ms per task", "rate": "Tasks/s", "alone": "One task alone, ms"}
STEPS = 7


def run_once(name, seconds):
    with tempfile.TemporaryDirectory() as scratch, world(Path(scratch)) as address:
        env = {"WORLD_URL": address, "BATCH_SECONDS": str(seconds)}
        return ENGINES[name].run(Path(scratch), env)


def median(runs, figure):
    return statistics.median(run[figure] for run in runs)


def spread(runs, figure):
    values, digits = [run[figure] for run in runs], 0 if figure == "rate" else 2
    return (
        f"{median(runs, figure):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"
    )


def by_process(runs):
    shares = [run["by_process"] for run in runs]
    return {name: median(shares, name) for name in shares[0]}


def print_engines(runs):
    header("Engine", *FIGURES.values(), "Tasks per CPU-second, Restate = 1", "CPU ms by process")
    for name, own in runs.items():
        restate = runs.get("restate")
        ratio = f"{median(restate, 'cpu') / median(own, 'cpu'):.2f}" if restate else ""
        row(name, *(spread(own, figure) for figure in FIGURES), ratio, format_cpu(by_process(own)))


def print_targets(runs):
    peers = {name: median(own, "alone") for name, own in runs.items() if ENGINES[name].program}
    targets_header()
    for name in (name for name in runs if name.startswith("handrail")):
        cpu, rate, alone = (median(runs[name], figure) for figure in FIGURES)
        if restate := runs.get("restate"):
            for figure, gain in (
                ("tasks per CPU-second", median(restate, "cpu") / cpu),
                ("tasks per second", rate / median(restate, "rate")),
            ):
                print_figure(f"{name}: {figure}", f"{gain:.2f}× Restate", "at least 2×", gain >= 2)
            share = alone / peers["restate"]
            print_figure(
                f"{name}: one task alone", f"{share:.2f}× Restate", "at most 0.75×", share <= 0.75
            )
        if peers:
            best = min(peers, key=peers.get)
            measured = f"{alone / peers[best]:.2f}× {best}, the fastest peer"
            print_figure(f"{name}: one task alone", measured, "under 1×", alone < peers[best])
        for server in ("redis", "rabbitmq"):
            used = 1000 * by_process(runs[name])[server] / STEPS
            print_figure(f"{name}: CPU of {server} per step", f"{used:.0f} µs")


@click.command()
@click.argument("engines", nargs=-1, type=click.Choice(list(ENGINES)))
@click.option("--rounds", default=3, type=click.IntRange(1))
@click.option("--seconds", default=5.0, help="How long each run keeps 100 tasks in flight.")
def main(engines, rounds, seconds):
    """Time ENGINES: by default Handrail, the floor, and each peer whose server is on PATH."""
    wanted = engines or [name for name, engine in ENGINES.items() if engine.by_default]
    runs = {name: [] for name in wanted if ENGINES[name].is_installed()}
    for name in (name for name in wanted if name not in runs):
        engine = ENGINES[name]
        click.echo(f"Left out {name}, which needs {engine.program} and {engine.library}.", err=True)
    for _ in range(rounds):
        for name, own in runs.items():
            own.append(run := run_once(name, seconds))
            click.echo(f"{name}: {run['rate']:.0f}/s; {format_cpu(run['by_process'])}", err=True)
    print_engines(runs)
    print_targets(runs)


if __name__ == "__main__":
    main()
