"""Tests that no fork repeats a write unasked, inherits an approval or undoes another's effect."""

import asyncio

import pytest
from aiohttp import web

from handrail import HandrailError
from handrail.api.filters import TaskFilter
from support.world import both, calls, says

pytestmark = pytest.mark.usefixtures("no_leftovers")

TRIP = """
    from handrail import End, State, Workflow
    class Trip(State):
        city: str = "Oslo"
        seen: dict = {}
    flow = Workflow("flow", Trip, modifiable=["city"])
    flow.step("look", "look", into="seen")
    for name in ("flight", "hotel", "car"):
        flow.step(name, name)
    flow.step("done", End("booked"))
"""
WAIVED = """
    from handrail import Approval, End, Next, State, Workflow
    class Claim(State):
        small: bool = False
    flow = Workflow("flow", Claim)
    flow.step("rate", lambda s: Next().set(small=True))
    flow.step("pay", "pay", approval=Approval(unless="small"))
    flow.step("done", End("paid"))
"""
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}


def sold_out(_):
    return web.Response(status=409, text="sold out")


async def trip(rig, world, undoable=(), failing="car", **settings):
    """Runs the task `t` until the tool `failing` fails, repairs that tool, and returns the view."""
    tools = rig.tool("look", "read")
    for name in ("flight", "hotel", "car"):
        undo = {"undo": f"un{name}"} if name in undoable else {}
        tools |= rig.tool(name, **undo, **settings.get(name, {}))
    await rig.start(tools, python=TRIP)
    world.tools[failing] = sold_out
    view = await rig.submit({}, "flow")
    world.tools.clear()
    world.requests.clear()
    return view


async def retry(rig, task_id="t"):
    (outcome,) = (await rig.client().retry(task_id, confirm=True)).outcomes
    assert outcome.applied, outcome
    return await rig.at_rest(outcome.fork or task_id)


async def refusal(attempt):
    with pytest.raises(HandrailError) as caught:
        await attempt
    return caught.value.reason


@pytest.mark.parametrize(
    ("undoable", "runs", "asks"),
    [
        (("flight", "hotel"), ["look", "flight", "hotel", "car"], None),
        (("hotel",), ["hotel", "car"], None),
        ((), ["car"], None),
        (("flight",), ["flight"], "hotel"),
    ],
)
async def test_a_retry_redoes_what_was_undone_and_not_what_is_in_effect(
    rig, world, undoable, runs, asks
):
    await trip(rig, world, undoable)
    view = await retry(rig)
    assert world.called == runs
    if asks:
        assert view.requests[0].text.endswith("hotel {} was done and was not undone.")
        assert await rig.client().override(view.task_id)
        view = await rig.at_rest(view.task_id)
        assert world.called == [*runs, "car"]
    assert view.status == "succeeded"


async def test_a_task_is_retried_once_however_many_ask(rig, world):
    await trip(rig, world)
    preview = await rig.client().retry(TaskFilter(status="failed"))
    assert (preview.confirmed, len(await rig.tasks())) == (False, 1)
    assert preview.outcomes[0].detail.startswith("runs again from step car")
    await asyncio.gather(*(rig.client(who).retry("t", confirm=True) for who in ("alice", "bob")))
    (again,) = (await rig.client().retry("t", confirm=True)).outcomes
    assert (again.reason, await refusal(rig.client().fork("t"))) == ("forked", "forked")
    fork, _ = await rig.tasks()
    assert ((await rig.at_rest(fork.task_id)).status, world.called) == ("succeeded", ["car"])
    (made,) = await rig.events("fork_made")
    assert (made["task_id"], made["by"] in ("alice", "bob")) == (fork.task_id, True)


async def test_a_write_of_unknown_outcome_is_never_retried_in_bulk(rig, world):
    world.script(calls("pay", cents=5), says("Paid."))
    release = world.hold("pay")
    await rig.start(rig.tool("pay", timeout="200ms"))
    assert (await rig.submit()).requests[0].kind == "unknown_outcome"
    release.set()
    (waiting,) = (await rig.client().retry("t", confirm=True)).outcomes
    assert waiting.reason == "write_unsettled"
    assert await rig.client().abort("t", undo=False)
    assert await refusal(rig.client().erase("t")) == "write_unsettled"
    world.script(calls("pay", cents=5, note="worded otherwise"), says("Paid."))
    (request,) = (await retry(rig)).requests
    assert ("may have been done" in request.text, world.called) == (True, ["pay"])


async def test_a_fork_of_a_fork_knows_every_write_and_undoes_only_its_own(rig, world):
    await trip(rig, world, ("hotel",))
    second = await retry(rig)
    world.requests.clear()
    third = await rig.client().fork(second.task_id, step="hotel")
    assert (await rig.at_rest(third.task_id)).requests[0].tool == "hotel"
    assert await rig.client().approve(third.task_id)
    assert (await rig.at_rest(third.task_id)).requests[0].tool == "car"
    assert await rig.client().abort(third.task_id)
    view = await rig.reaches("aborted", task_id=third.task_id)
    assert world.called == ["hotel", "unhotel"]
    assert [left.tool for left in view.not_undone] == ["flight", "hotel", "car"]
    (forked,) = await rig.events("forked", task_id=third.task_id)
    assert not any(event.get("history") for event in forked["history"])


async def test_a_fork_from_an_invalid_point_is_refused(rig, world):
    await trip(rig, world, ("flight", "hotel"))
    client = rig.client()
    assert await refusal(client.fork("t", step="hotel")) == "undone"
    assert await refusal(client.fork("t", step="done")) == "unknown_step"
    assert await refusal(client.fork("t", turn=1)) == "invalid"
    assert len(await rig.tasks()) == 1


async def test_an_approval_is_not_inherited_and_a_live_task_forks_only_dry(rig, world):
    critical = {"level": "critical"}
    await trip(rig, world, car=critical)
    assert await refusal(rig.client().fork("t")) == "unfinished"
    dry = await rig.client().fork("t", step="flight", dry_run=True)
    assert ((await rig.at_rest(dry.task_id)).status, world.called) == ("succeeded", [])
    world.tools["car"] = sold_out
    assert await rig.client().approve("t")
    await rig.reaches("failed")
    (request,) = (await retry(rig)).requests
    assert (request.tool, request.approved_by, world.called) == ("car", [], ["car"])


async def test_a_rules_waiver_is_not_inherited(rig, world):
    world.tools["pay"] = sold_out
    await rig.start(rig.tool("pay"), python=WAIVED)
    assert (await rig.submit({}, "flow")).status == "failed"
    fork = await rig.client().fork("t", step="pay")
    assert ((await rig.at_rest(fork.task_id)).requests[0].tool, world.called) == ("pay", ["pay"])


async def test_what_people_changed_and_skipped_outlives_a_retry(rig, world):
    flight = {"level": "critical", "parameters": CITY}
    await trip(rig, world, ("flight",), flight=flight)
    client, world.tools["car"] = rig.client(), sold_out
    assert await client.override("t", target_step="hotel")
    assert await client.modify("t", {"city": "Rome"}, approve=True)
    await rig.reaches("failed")
    world.tools.clear()
    world.requests.clear()
    view = await retry(rig)
    assert view.requests[0].arguments == {"city": "Rome"}
    assert await client.approve(view.task_id)
    await rig.reaches("succeeded", task_id=view.task_id)
    assert world.called == ["look", "flight", "car"]


async def test_past_a_point_of_no_return_a_retry_goes_on_in_place(rig, world):
    view = await trip(rig, world, hotel={"final": True})
    assert view.requests[0].kind == "failure"
    assert ((await retry(rig)).status, world.called) == ("succeeded", ["car"])


async def test_a_resent_retry_gets_its_verdict_though_the_task_has_ended_since(rig, world):
    await trip(rig, world, hotel={"final": True})
    url, order = f"{rig.urls['intervention']}/v1/bulk/retry", {"task_ids": ["t"], "order_id": "o"}

    async def send():
        headers = {"Authorization": "Bearer alice-key-0123456789"}
        reply = await rig.http.post(url, headers=headers, json=order | {"confirm": True})
        return [(outcome["applied"], outcome["fork"]) for outcome in reply.json()["outcomes"]]

    world.tools["car"] = sold_out
    assert await send() == [(True, None)]
    await rig.at_rest()
    assert await rig.client("bob").abort("t", undo=False)
    await rig.reaches("aborted")
    assert (await send(), len(await rig.tasks())) == ([(True, None)], 1)


async def test_an_agents_retry_keeps_its_turns_up_to_the_last_write(rig, world):
    turns = [calls("look"), both(calls("pay"), calls("mail")), calls("look", again=1)]
    world.script(*turns, web.Response(status=400))
    world.tools = {"pay": lambda _: {"receipt": 77}, "mail": sold_out}
    await rig.start(rig.tool("look", "read") | rig.tool("pay") | rig.tool("mail"))
    assert (await rig.submit()).status == "failed"
    first = world.requests_to("mail")[0].key
    world.script(*turns, says("Done."))
    world.tools, world.requests[:] = {}, []
    view = await retry(rig)
    assert (view.output, world.called) == ("Done.", ["mail", "look"])
    assert ("77" in str(world.prompts[-1]), world.requests[0].key != first) == (True, True)
    assert all(turn["exact"] for turn in await rig.client().prompts(view.task_id))
    again = await rig.client().fork(view.task_id, turn=2)
    assert (await rig.at_rest(again.task_id)).requests[0].tool == "pay"


async def test_a_forks_history_and_card_are_masked(rig, world):
    card = "4111111111111111"
    world.script(calls("pay", card=card), says("Paid."))
    await rig.start(rig.tool("pay", sensitive=["card"]))
    await rig.submit()
    view = await rig.at_rest((await rig.client().fork("t")).task_id)
    shown = [view, await rig.events(task_id=view.task_id), await rig.client().audit()]
    assert ("****1111" in view.requests[0].text, card in str(shown)) == (True, False)
