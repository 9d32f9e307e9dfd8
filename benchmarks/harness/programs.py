"""Runs the benchmarks' own servers as child processes on loopback."""

import sys
from contextlib import contextmanager
from pathlib import Path

from handrail.dev.processes import Process, accepts_connections, free_port

HOME = Path(__file__).parent.parent


def url(port):
    return f"http://127.0.0.1:{port}"


@contextmanager
def listening(directory, port, *command, env=None, cwd=HOME):
    log = directory / f"{port}.log"
    with Process(list(map(str, command)), log=log, env=env, cwd=cwd, grace=2) as process:
        process.wait_until(lambda: accepts_connections(port), "listen")
        yield process


@contextmanager
def world(directory, model_latency=0):
    """Runs the stand-in for the yardstick's model and tools, and yields its URL."""
    port = free_port()
    with listening(directory, port, sys.executable, "-m", "harness.world", port, model_latency):
        yield url(port)
