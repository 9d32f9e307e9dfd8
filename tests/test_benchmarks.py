"""Checks that the benchmarks run and their tasks give the right results, but not their speed."""

import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"


@pytest.mark.parametrize(
    ("command", "last_row"),
    [
        ("yardstick.py handrail-amqp --rounds 1 --seconds 0.1", "CPU of rabbitmq per step"),
        ("targets.py parked long-task --scale 0.0001", "CPU ms of step 5"),
        ("wide.py streams cards --scale 0.0001", "with a card sent"),
    ],
)
def test_a_benchmark_runs_to_the_end_of_its_table(command, last_row):
    done = subprocess.run(
        [sys.executable, *command.split()], cwd=BENCHMARKS, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert last_row in done.stdout.splitlines()[-1]
