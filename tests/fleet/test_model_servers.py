"""Tests a fleet on TGI's stand-in, and what `handrail check` reports about model servers."""

import asyncio
import json
import random

import pytest
from click.testing import CliRunner

from handrail.cli import main
from support.model_servers import LlamaCpp
from support.tgi import Tgi
from support.world import calls

pytestmark = pytest.mark.usefixtures("no_leftovers")


@pytest.mark.parametrize("version", ["2.0.3", "3.0.1", "3.3.6"])
async def test_calls_that_share_an_id_get_separate_approvals_runs_and_keys(rig, world, version):
    world.tools["pay"] = lambda request: {"receipt": len(world.requests)}
    async with Tgi(version) as tgi:
        tgi.script(*[calls("pay", cents=5)] * 3, "Paid.")
        model = {"kind": "tgi", "url": tgi.url, "protocol": "native", "stream": True}
        await rig.start(rig.tool("pay", "critical"), model=model)
        view, asked = await rig.submit(), []
        while view.requests:
            assert len(world.requests) == len(asked)
            asked.append(view.requests[0].request_id)
            assert await rig.client().approve("t", request_id=asked[-1])
            view = await rig.at_rest()
    assert (view.output, tgi.refusals) == ("Paid.", [])
    assert [request.body for request in world.requests] == [{"cents": 5}] * 3
    assert len(set(asked)) == len({request.key for request in world.requests}) == 3


async def test_two_workers_keep_a_small_server_busy_with_few_refusals(rig):
    tasks, durations = 300, random.Random(1)

    async def generate(body):
        await asyncio.sleep(durations.uniform(0.05, 0.15))
        return "Done."

    async with Tgi(concurrency=8) as tgi:
        tgi.model = generate
        rig.configure(agent={"retries": 0}, model={"kind": "tgi", "url": tgi.url})
        await rig.run("intake")
        for number in range(tasks):
            await rig.client("app").submit("agent", "Go.", task_id=str(number))
        await asyncio.gather(*(rig.run("worker", concurrency=20) for _ in range(2)))
        await rig.all_succeed(tasks, timeout=60)
    assert len(tgi.generations) == tasks
    assert 0 < len(tgi.refusals) < tasks / 5
    assert sum(tgi.occupancy) / tasks > 8 / 2


@pytest.mark.parametrize(
    ("takes_tools", "protocol", "passes"),
    [(True, "native", True), (False, "native", False), (False, "json", True)],
)
async def test_check_catches_a_server_that_drops_tools(rig, takes_tools, protocol, passes):
    async with LlamaCpp() as server:
        server.takes_tools = takes_tools
        rig.configure(rig.tool("find"), model={"url": server.url, "protocol": protocol})
        where = ["--amqp-url", rig.servers.amqp_url, "--redis-url", rig.servers.redis_url]
        where += ["--namespace", rig.namespace]
        words = ["check", "--json", "--config", str(rig.config), *where]
        ran = await asyncio.to_thread(CliRunner().invoke, main, words, catch_exceptions=False)
    faults = [found["detail"] for found in json.loads(ran.stdout)["findings"] if not found["ok"]]
    assert ["leaves `tools` out" in fault for fault in faults] == [True] * (not passes)
