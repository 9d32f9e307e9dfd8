"""Tests that writes of unknown outcome are settled, and that effects are undone or reported."""

import asyncio

import pytest
from aiohttp import web

from support.waiting import until
from support.world import calls, says

TRIP = """
    from handrail import End, State, Workflow
    flow = Workflow("flow", State)
    for booking in ("flight", "hotel", "car"):
        flow.step(booking, booking)
    flow.step("done", End("booked"))
"""
BOOKINGS = ["flight", "hotel", "car"]
SOON = {"timeout": "500ms"}  # An unknown outcome is settled only after the tool's timeout.


def fails(status, **headers):
    return lambda _: web.Response(status=status, text="sold out", headers=headers)


def in_turn(*handlers):
    queue = list(handlers)
    return lambda request: queue.pop(0)(request) if queue else {"ok": True}


def lose_the_reply(request):
    request.drop()


async def start_trip(rig, workers=1, **settings):
    """Starts a fleet with the trip workflow. Each booking has an undo, unless it is final."""
    tools = {}
    for name in BOOKINGS:
        own = settings.get(name, {})
        tools |= rig.tool(name, **({} if own.get("final") else {"undo": f"un{name}"}) | own)
    await rig.start(tools, python=TRIP, workers=workers)


async def settle(rig, decision, **fields):
    assert await rig.client().confirm("t", decision, **fields)
    return await rig.at_rest()


@pytest.mark.parametrize("program", ["flow", "agent"])
async def test_a_failure_undoes_newest_first(rig, world, program):
    world.script(*map(calls, BOOKINGS), web.Response(status=400))
    world.tools = {"hotel": lambda _: {"room": 12}, "car": fails(409)}
    await start_trip(rig)
    view = await rig.submit({}, program)
    assert (view.status, view.not_undone) == ("failed", [])
    assert world.called == [*BOOKINGS, "unhotel", "unflight"]
    assert world.requests_to("unhotel")[0].body == {"arguments": {}, "result": {"room": 12}}
    assert len({request.key for request in world.requests}) == 5


async def test_an_error_that_the_model_recovers_from_undoes_nothing(rig, world):
    world.script(*map(calls, BOOKINGS), says("No car, but the rest is booked."))
    world.tools["car"] = fails(409)
    await start_trip(rig)
    assert ((await rig.submit()).status, world.called) == ("succeeded", BOOKINGS)


@pytest.mark.parametrize("idempotent", [True, False])
async def test_undo_survives_the_death_of_its_worker(rig, world, idempotent):
    rig.lease, world.tools["car"] = "1s", fails(409)
    release = world.hold("unhotel")
    await start_trip(rig, workers=0, hotel={"idempotent": idempotent, "timeout": "2s"})
    doomed = await rig.spawn("worker")
    await rig.client().submit("flow", {}, task_id="t")
    await until(lambda: world.requests_to("unhotel"))
    doomed.process.kill()
    release.set()
    await rig.run("worker")
    view = await rig.at_rest()
    if not idempotent:
        assert [(r.kind, r.tool) for r in view.requests] == [("unknown_outcome", "hotel")]
        view = await settle(rig, "happened")
    assert (view.status, view.not_undone) == ("failed", [])
    assert world.called == [*BOOKINGS, *["unhotel"] * (1 + idempotent), "unflight"]
    assert len({request.key for request in world.requests_to("unhotel")}) == 1


@pytest.mark.parametrize(
    ("way_out", "then", "left"),
    [
        (lambda client: client.confirm("t", "retry"), ["unhotel", "unflight"], []),
        (lambda client: client.confirm("t", "happened"), ["unflight"], []),
        (lambda client: client.override("t"), ["unflight"], ["hotel"]),
        (lambda client: client.abort("t", undo=False), [], ["flight", "hotel"]),
    ],
    ids=["retry", "done by hand", "skip", "give up"],
)
async def test_a_failed_undo_waits_for_a_person(rig, world, way_out, then, left):
    world.tools = {"car": fails(409), "unhotel": in_turn(fails(403))}
    await start_trip(rig)
    (request,) = (await rig.submit({}, "flow")).requests
    assert (request.kind, request.tool) == ("failure", "hotel")
    assert "could not be undone" in request.text and "sold out" in request.text
    assert await way_out(rig.client())
    view = await rig.reaches("failed", "aborted")
    assert world.called == [*BOOKINGS, "unhotel", *then]
    assert [effect.tool for effect in view.not_undone] == left


async def test_an_effect_with_no_undo_is_reported(rig, world):
    world.tools["car"] = fails(409)
    await rig.start(
        rig.tool("flight", undo="unflight") | rig.tool("hotel") | rig.tool("car"), python=TRIP
    )
    left = (await rig.submit({}, "flow")).not_undone
    assert [(effect.tool, effect.why) for effect in left] == [("hotel", "the tool has no undo")]
    assert world.called == [*BOOKINGS, "unflight"]


async def test_past_a_final_write_nothing_is_undone(rig, world):
    world.tools["car"] = fails(409)
    await start_trip(rig, hotel={"final": True})
    assert [request.kind for request in (await rig.submit({}, "flow")).requests] == ["failure"]
    client = rig.client()
    assert (await client.abort("t")).reason == "point_of_no_return"
    assert (await client.modify("t", {}, target_step="hotel")).reason == "point_of_no_return"
    assert await client.abort("t", undo=False)
    assert [effect.tool for effect in (await rig.at_rest()).not_undone] == ["flight", "hotel"]
    assert world.called == BOOKINGS


async def test_an_abort_during_a_final_write_undoes_nothing_if_it_lands(rig, world):
    release = world.hold("hotel")
    await start_trip(rig, hotel={"final": True})
    await rig.client().submit("flow", {}, task_id="t")
    await until(lambda: world.requests_to("hotel"))
    assert await rig.client().abort("t")
    release.set()
    left = (await rig.reaches("aborted")).not_undone
    assert [effect.why for effect in left] == ["hotel is a point of no return"] * 2
    assert world.called == ["flight", "hotel"]


async def test_a_charge_of_unknown_outcome_goes_to_a_person_and_not_to_the_model(rig, world):
    """Three tasks at once, because each must first wait for its write to settle."""
    endings = {"happened": 1, "retry": 2, "abort": 1}
    world.model = lambda body: calls("charge") if len(body["messages"]) == 2 else says("Paid.")
    world.tools["charge"] = in_turn(lose_the_reply, fails(500), lose_the_reply)
    await rig.start(rig.tool("charge", undo="refund", **SOON))
    views = await asyncio.gather(*(rig.submit(task_id=ending) for ending in endings))
    assert {request.kind for view in views for request in view.requests} == {"unknown_outcome"}
    assert (len(world.prompts), world.called) == (3, ["charge"] * 3)

    client = rig.client()
    assert (await client.override("retry")).reason == "write_unsettled"
    assert await client.confirm("happened", "happened", result={"receipt": 7})
    assert (await rig.at_rest("happened")).output == "Paid."
    assert '{"receipt":7}' in world.prompts[-1]["messages"][-1]["content"]
    assert await client.confirm("retry", "retry")
    assert (await rig.at_rest("retry")).output == "Paid."
    assert await client.abort("abort")
    assert await client.confirm("abort", "happened")
    assert (await rig.reaches("aborted", task_id="abort")).not_undone == []
    assert [request.task_id for request in world.requests_to("refund")] == ["abort"]
    for task_id, attempts in endings.items():
        keys = [
            request.key for request in world.requests_to("charge") if request.task_id == task_id
        ]
        assert (len(keys), len(set(keys))) == (attempts, 1)


async def test_reconcile_settles_an_unknown_outcome_or_a_person_does(rig, world):
    findings = {
        "landed": {"happened": True, "result": {"seat": "4A"}},
        "lost": {"happened": False},
        "unclear": {"status": "pending"},
        "down": web.Response(status=403),
    }
    world.tools = {
        "flight": in_turn(*[lose_the_reply] * 4),
        "find": lambda request: findings[request.task_id],
        "hotel": fails(409),
    }
    await start_trip(rig, flight={"reconcile": "find", **SOON})
    views = await asyncio.gather(*(rig.submit({}, "flow", name) for name in findings))
    seen = {name: [r for r in world.requests if r.task_id == name] for name in findings}
    assert {name: [r.tool for r in requests] for name, requests in seen.items()} == {
        "landed": ["flight", "find", "hotel", "unflight"],
        "lost": ["flight", "find", "flight", "hotel", "unflight"],
        "unclear": ["flight", "find"],
        "down": ["flight", "find"],
    }
    assert [view.requests[0].kind for view in views[2:]] == ["unknown_outcome"] * 2
    assert seen["landed"][-1].body["result"] == {"seat": "4A"}
    assert len({request.key for request in seen["lost"][:3]}) == 1


@pytest.mark.parametrize(
    ("failure", "settings"),
    [
        (fails(503, **{"Handrail-Executed": "false"}), {}),
        (fails(503), {"http": {"not_executed": [503]}}),
        (lose_the_reply, {"idempotent": True}),
    ],
    ids=["header", "status", "idempotent"],
)
async def test_a_write_is_repeated_under_its_key_when_that_is_safe(rig, world, failure, settings):
    world.tools["flight"] = in_turn(failure)
    await start_trip(rig, flight=settings)
    assert ((await rig.submit({}, "flow")).outcome, world.called) == (
        "booked",
        ["flight", *BOOKINGS],
    )
    assert world.requests[0].key == world.requests[1].key


@pytest.mark.parametrize("program", ["flow", "agent"])
async def test_a_dry_run_reads_and_only_records_its_writes(rig, world, program):
    world.script(*map(calls, BOOKINGS), says("Booked."))
    tools = rig.tool("flight", "read") | rig.tool("hotel", undo="un") | rig.tool("car", "critical")
    await rig.start(tools, python=TRIP)
    view = await rig.submit({}, program, dry_run=True)
    assert (view.status, view.dry_run, world.called) == ("succeeded", True, ["flight"])
    recorded = [(e["tool"], "needs_approval" in e) for e in await rig.events("call_simulated")]
    assert recorded == [("hotel", False), ("car", True)]


async def test_a_failed_dry_run_has_nothing_to_undo(rig, world):
    world.tools["car"] = fails(409)
    tools = rig.tool("flight", undo="un") | rig.tool("hotel", final=True) | rig.tool("car", "read")
    await rig.start(tools, python=TRIP)
    view = await rig.submit({}, "flow", dry_run=True)
    assert (view.status, view.not_undone, world.called) == ("failed", [], ["car"])
