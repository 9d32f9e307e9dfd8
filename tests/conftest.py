"""Provides the fixtures that all test directories share.

A test of a running fleet looks like this:

    async def test_a_payment_is_sent_once(rig, world, no_leftovers):
        world.script(calls("pay", cents=5), says("Paid."))
        await rig.start(rig.tool("pay"))
        view = await rig.submit()
        assert (view.output, world.called) == ("Paid.", ["pay"])

Tests that need no Redis or RabbitMQ use `support.journals` (the core alone) or
`support.agent_runner` (the core with real model and tool clients).
"""

from contextlib import suppress

import pytest

from support.rig import Rig
from support.servers import real_servers
from support.waiting import until
from support.world import World


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Escapes lone surrogates in captured output, because xdist cannot send them."""
    report = yield
    report.sections = [
        (n, t.encode(errors="backslashreplace").decode()) for n, t in report.sections
    ]
    return report


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    """Runs one real Redis and one real RabbitMQ for the whole test session.

    Most tests use them only through `rig`, which has a namespace of its own. Others read
    `servers.redis_url` and `servers.amqp_url`. A test that stops a server must start its own, with
    `support.servers.real_servers`.
    """
    with real_servers(tmp_path_factory.mktemp("servers"), users=("shop", "bank")) as running:
        yield running


@pytest.fixture
async def world():
    """Fakes everything that Handrail calls: a model server and HTTP tools.

    A test sets the model's replies with `world.script(...)` and a tool's behaviour with
    `world.tools[name] = handler`. It then asserts on `world.called`, `world.requests` or
    `world.prompts`. See `support.world.World`.
    """
    async with World() as running:
        yield running


@pytest.fixture
async def rig(servers, world, tmp_path):
    """Gives the test a Handrail fleet of its own, which uses `servers` and calls `world`.

    No service runs until `await rig.start(tools)`. A test then submits a task with `rig.submit()`,
    acts as an operator through `rig.client()`, and waits with `rig.at_rest()` or `rig.reaches()`.
    See `support.rig.Rig`.
    """
    async with Rig(servers, world, tmp_path) as running:
        yield running


@pytest.fixture
async def no_leftovers(rig):
    """Fails the test if it leaves unsent messages, or a finished task's lease, slot or timer."""
    left = []

    async def nothing_is_left():
        left[:] = await rig.leftovers()
        return not left

    yield
    with suppress(AssertionError):  # The assertion below says what is left.
        await until(nothing_is_left, timeout=25)
    assert left == []
