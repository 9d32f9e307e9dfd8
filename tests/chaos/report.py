"""A run's figures as text."""

import statistics
import time
from collections import Counter

SHOWN = 20


def report(run):
    figures, records = run.figures, run.ledger.records.values()
    minutes = (time.time() - run.began) / 60
    amqp = sum(record.story.amqp for record in records)
    effects = Counter(v.role for record in records for v in record.visits if v.effect)
    says = Counter(say.message["intervention_type"] for record in records for say in record.says)
    handovers = list(figures.handovers(run.directory / "stays.txt"))
    calm = [seconds for seconds, in_peace in handovers if in_peace]
    rules = Counter(
        rule for rule, _ in {(rule, text.split(":")[0]) for rule, text in run.violations}
    )
    lines = [
        f"Seed {run.seed}, lease {run.lease} s, {minutes:.1f} minutes. Evidence: {run.directory}",
        f"Tasks: {len(records):,} ({amqp:,} over AMQP); {_counts(figures.endings)}",
        f"Effects: {effects['call']:,} writes, {effects['undo']:,} undos",
        f"Interventions: {says.total():,}; {_counts(says)}",
        f"Faults: {run.faults.total():,}",
        *(f"  {times:5} {kind}" for kind, times in sorted(run.faults.items())),
        f"Violations: {len(run.violations)}; tasks by rule: {_counts(rules)}",
        *(f"  {rule}: {text}" for rule, text in run.violations[:SHOWN]),
        f"Leaks: {len(run.leaks)}",
        *(f"  {leak}" for leak in run.leaks[:SHOWN]),
        f"Seconds until a killed worker's task was with another (target: {run.lease + 2}):",
        f"  with no fault on Redis or another worker meanwhile: {_spread(calm, run)}",
        f"  all: {_spread([seconds for seconds, _ in handovers], run)}",
        f"Unknown outcomes caused by SIGTERM (target: none): {figures.unknown['SIGTERM']}",
        f"Unknown outcomes by cause: {_counts(figures.unknown)}",
        f"Errors in the services' logs: {_counts(run.stack.errors())}",
        "Resident MB of the replicas that were never restarted, at even steps through the run:",
        *(f"  {name:20} {_steps(samples)}" for name, samples in figures.memory.items()),
    ]
    return "\n".join(lines)


def _counts(counter):
    return ", ".join(f"{times:,} {name}" for name, times in counter.most_common()) or "none"


def _spread(seconds, run):
    if not seconds:
        return "none measured"
    late = sum(value > run.lease + 2 for value in seconds)
    return (
        f"median {statistics.median(seconds):.1f}, longest {max(seconds):.1f}; "
        f"{late:,} of {len(seconds):,} over the target"
    )


def _steps(samples):
    places = sorted({round(n * (len(samples) - 1) / 10) for n in range(11)})
    return " ".join(f"{samples[place]:4.0f}" for place in places)
