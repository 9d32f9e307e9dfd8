"""Runs one of the examples' small servers."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from handrail.dev.processes import LOOPBACK, Process, accepts_connections, free_port


@contextmanager
def python_server(module: str, *arguments: str | Path, logs: Path) -> Iterator[str]:
    """Runs `python -m MODULE PORT ARGUMENTS`, and yields its URL once it listens."""
    port = free_port()
    command = [sys.executable, "-P", "-m", module, str(port), *arguments]
    with Process(command, log=logs / f"{module}.log", name=module, grace=1) as server:
        server.wait_until(lambda: accepts_connections(port), "accept connections")
        yield f"http://{LOOPBACK}:{port}"
