from contextlib import suppress

import pytest

from support.rig import Rig
from support.servers import real_servers
from support.waiting import until
from support.world import World


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """xdist cannot pass on a lone surrogate, which some tests have logged."""
    report = yield
    report.sections = [
        (n, t.encode(errors="backslashreplace").decode()) for n, t in report.sections
    ]
    return report


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    """Shared by all tests, each in its own namespace. A test that stops a server has its own."""
    with real_servers(tmp_path_factory.mktemp("servers"), users=("shop", "bank")) as running:
        yield running


@pytest.fixture
async def world():
    async with World() as running:
        yield running


@pytest.fixture
async def rig(servers, world, tmp_path):
    async with Rig(servers, world, tmp_path) as running:
        yield running


@pytest.fixture
async def no_leftovers(rig):
    """Fails a test after which a finished task keeps a lease, a slot, a timer or a letter."""
    left = []

    async def nothing_is_left():
        left[:] = await rig.leftovers()
        return not left

    yield
    with suppress(AssertionError):  # The assertion below says what is left.
        await until(nothing_is_left, timeout=25)
    assert left == []
