"""Formats a run's results and measurements as text."""

import statistics
import time
from collections import Counter

MAX_LISTED = 20


def report(run):
    measurements, records = run.measurements, run.ledger.records.values()
    minutes = (time.time() - run.began) / 60
    amqp = sum(record.scenario.amqp for record in records)
    effects = Counter(e.role for record in records for e in record.entries if e.effect)
    interventions = Counter(
        sent.message["intervention_type"] for record in records for sent in record.interventions
    )
    handovers = list(measurements.handovers(run.directory / "ownership.txt"))
    undisturbed = [seconds for seconds, no_other_fault in handovers if no_other_fault]
    rules = Counter(
        rule for rule, _ in {(rule, text.split(":")[0]) for rule, text in run.violations}
    )
    lines = [
        f"Seed {run.seed}, lease {run.lease} s, {minutes:.1f} minutes. Evidence: {run.directory}",
        f"Tasks: {len(records):,} ({amqp:,} over AMQP); {_counts(measurements.endings)}",
        f"Effects: {effects['call']:,} writes, {effects['undo']:,} undos",
        f"Interventions: {interventions.total():,}; {_counts(interventions)}",
        f"Faults: {run.faults.total():,}",
        *(f"  {times:5} {kind}" for kind, times in sorted(run.faults.items())),
        f"Violations: {len(run.violations)}; tasks by rule: {_counts(rules)}",
        *(f"  {rule}: {text}" for rule, text in run.violations[:MAX_LISTED]),
        f"Leaks: {len(run.leaks)}",
        *(f"  {leak}" for leak in run.leaks[:MAX_LISTED]),
        f"Seconds until a killed worker's task was with another (target: {run.lease + 2}):",
        f"  with no fault on Redis or another worker meanwhile: {_spread(undisturbed, run)}",
        f"  all: {_spread([seconds for seconds, _ in handovers], run)}",
        f"Unknown outcomes caused by SIGTERM (target: none): {measurements.unknown['SIGTERM']}",
        f"Unknown outcomes by cause: {_counts(measurements.unknown)}",
        f"Errors in the services' logs: {_counts(run.fleet.errors())}",
        "Resident MB of the replicas that were never restarted, at even steps through the run:",
        *(
            f"  {name:20} {_evenly_spaced(samples)}"
            for name, samples in measurements.memory.items()
        ),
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


def _evenly_spaced(samples):
    indexes = sorted({round(n * (len(samples) - 1) / 10) for n in range(11)})
    return " ".join(f"{samples[index]:4.0f}" for index in indexes)
