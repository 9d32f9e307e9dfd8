"""Tests how a service's process starts."""

import resource
import sys
from pathlib import Path

import pytest

from handrail.dev.processes import free_port

BREAK_LIBRARY = {
    # pamqp is checked on import, and aiohttp when the service is built.
    "pamqp": "from pamqp import decode; del decode.METHODS",
    "aiohttp": "from aiohttp import BytesPayload, Payload\n"
    "del BytesPayload.write_with_length, Payload.write_with_length",
}


@pytest.mark.parametrize(
    ("command", "library"),
    [
        ("intake", "pamqp"),
        ("check", "pamqp"),
        ("worker", "aiohttp"),
        ("intervention", "aiohttp"),
    ],
)
def test_an_incompatible_library_is_reported_in_one_line(launch, on_startup, command, library):
    Path("handrail.yaml").write_text("agents: {}")
    on_startup(BREAK_LIBRARY[library])
    unused = f"127.0.0.1:{free_port()}"
    service = launch(command, f"--amqp-url=amqp://{unused}/", f"--redis-url=redis://{unused}/")
    assert service.wait_for_exit() == 1
    (line,) = service.output.splitlines()
    assert line.startswith(f"Error: Handrail cannot run with {library} ")


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux, to read another process's limits")
async def test_a_service_may_open_as_many_sockets_as_the_system_allows(rig):
    rig.configure()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard - 1, hard))
    try:
        worker = await rig.spawn("worker")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert resource.prlimit(worker.process.pid, resource.RLIMIT_NOFILE) == (hard, hard)
