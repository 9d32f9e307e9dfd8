"""Checks that Handrail avoids the ways in which similar systems have repeated an effect."""

import json

import pytest
from aiohttp import web

from support.waiting import until
from support.world import calls, says

pytestmark = pytest.mark.usefixtures("no_leftovers")


async def test_a_write_that_blocks_its_whole_worker_past_its_lease_is_made_once(rig, world):
    module = f"""
        import urllib.request, handrail

        @handrail.tool(timeout="1m")
        async def pay():
            return urllib.request.urlopen("{world.url}/tools/pay").read().decode()
    """
    world.script(calls("pay"), says("Done."))
    release, rig.lease = world.hold("pay"), "1s"
    await rig.start(python=module, agent={"tools": ["pay"]}, workers=0)
    await rig.spawn("worker")
    await rig.enqueue("t")
    await until(lambda: world.requests)
    await rig.run("worker")
    assert "pay to settle" in (await rig.reaches("waiting")).waiting_for.reason
    release.set()
    assert ((await rig.at_rest()).status, world.called) == ("succeeded", ["pay"])


@pytest.mark.parametrize(
    ("settings", "status"),
    [({"idempotent": True}, "succeeded"), ({"reconcile": "find"}, "succeeded"), ({}, "waiting")],
)
async def test_a_model_that_asks_until_it_has_a_receipt_charges_once(rig, world, settings, status):
    def charge(request):
        if len(world.requests_to("charge")) == 1:
            request.drop()
        return {"receipt": 7}

    def model(body):
        return says("Paid.") if "receipt" in body["messages"][-1]["content"] else calls("charge")

    world.model = model
    world.tools = {"charge": charge, "find": lambda _: {"happened": True, "result": "receipt 7"}}
    await rig.start(rig.tool("charge", timeout="1s", **settings))
    view = await rig.submit()
    assert (view.status, len({request.key for request in world.requests_to("charge")})) == (
        status,
        1,
    )
    assert len(world.requests_to("charge")) == 1 + ("idempotent" in settings)
    assert [request.kind for request in view.requests] == ["unknown_outcome"] * (not settings)


async def test_three_odd_shapes_of_one_call_are_three_calls(rig, world):
    def call(id, arguments):
        return {"id": id, "type": "function", "function": {"name": "pay", "arguments": arguments}}

    delta = {"role": "assistant", "tool_calls": call("", '{"cents": 5}') | {"index": 0}}
    chunk = json.dumps({"choices": [{"delta": delta, "finish_reason": "stop"}]})
    world.script(
        {"content": None, "tool_calls": [call("0", {"cents": 5})]},
        {"content": None, "tool_calls": [call("0", '{"cents": 5}')]},
        web.Response(text=f"data: {chunk}\n\ndata: [DONE]\n\n", content_type="text/event-stream"),
        says("Paid."),
    )
    world.tools["pay"] = lambda _: {"receipt": len(world.requests)}
    await rig.start(rig.tool("pay", "critical"), model={"stream": True})
    view, asked = await rig.submit(), set()
    while view.requests:
        asked.add(view.requests[0].request_id)
        assert await rig.client().approve("t", request_id=view.requests[0].request_id)
        view = await rig.at_rest()
    assert (view.output, [request.body for request in world.requests]) == (
        "Paid.",
        [{"cents": 5}] * 3,
    )
    assert len(asked) == len({request.key for request in world.requests}) == 3
