"""Tests what a service does to its own process."""

import resource
import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows another process's limits")
async def test_a_service_may_open_as_many_sockets_as_the_system_allows(rig):
    rig.configure()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard - 1, hard))
    try:
        worker = await rig.spawn("worker")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert resource.prlimit(worker.process.pid, resource.RLIMIT_NOFILE) == (hard, hard)
