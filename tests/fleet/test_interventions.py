"""Tests that an intervention at any moment, over HTTP or AMQP, gets exactly one verdict."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from aiohttp import web

import handrail
from support.rig import KEYS
from support.waiting import until
from support.world import calls, says

FLOW = """
    from handrail import Approval, End, State, Workflow

    class Parcel(State):
        address: str
        weight: int
        price: int = 0

    flow = Workflow("flow", Parcel, modifiable=["address"])
    flow.step("quote", "quote", into="price")
    flow.step("book", "book")
    flow.step("ship", "ship", approval=Approval(approvers=["alice"]))
    flow.step("done", End("shipped", output=["address", "price"]))
"""
PARAMETERS = {"properties": {"address": {"type": "string"}, "weight": {"type": "integer"}}}
OLD, NEW = {"address": "Old St", "weight": 2}, {"address": "New St", "weight": 2}
MOVE = {"address": "New St"}
APPLIED = {"applied": True}


def ago(**span):
    return datetime.now(UTC) - timedelta(**span)


def parcel_tools(rig, **book):
    shared = {"parameters": PARAMETERS, "modifiable": ["address"]}
    return (
        rig.tool("quote", "read", **shared)
        | rig.tool("book", **shared | {"undo": "unbook"} | book)
        | rig.tool("ship", "critical", approval={"approvers": ["alice"]}, **shared)
    )


@pytest.fixture
def reach(rig, world):
    """Returns a function that brings a task which quotes, books and ships to a given status.

    That function returns an object with which the test lets the task go on.
    """
    world.script(*(calls(tool, **OLD) for tool in ("quote", "book", "ship")), says("Shipped."))
    world.tools["quote"] = lambda _: 5

    async def start(status="waiting", program="flow", tools=None):
        await rig.start(tools or parcel_tools(rig), python=FLOW, workers=status != "queued")
        release = world.hold("quote", 5) if status == "running" else asyncio.Event()
        await rig.client("app").submit(program, OLD, task_id="t")
        if status == "running":
            await until(lambda: world.requests)
        await (rig.at_rest() if status == "waiting" else rig.reaches(status))

        async def go_on():
            release.set()
            if status == "queued":
                await rig.run("worker")
            return await rig.at_rest()

        return go_on

    return start


@pytest.fixture(params=["http", "amqp"])
async def say(request, rig):
    """Returns a function that sends an intervention over HTTP or AMQP, and returns its verdict."""
    system = await rig.amqp() if request.param == "amqp" else None

    async def send(kind, who="alice", message_id=None, task_id="t", **fields):
        body = {"intervention_type": kind, **fields}
        if system:
            body |= {"task_id": task_id, "approver_id": who}
            return await system.ask("interventions", body, message_id=message_id)
        headers = {"Authorization": f"Bearer {KEYS[who]}"}
        headers |= {"Idempotency-Key": message_id} if message_id else {}
        url = f"{rig.urls['intervention']}/v1/tasks/{task_id}/interventions"
        reply = await rig.http.post(url, json=body, headers=headers)
        assert reply.status_code == 200 if reply.json()["applied"] else reply.is_client_error
        return reply.json()

    send.channel = request.param
    return send


any_status = pytest.mark.parametrize("status", ["queued", "running", "waiting"])
any_program = pytest.mark.parametrize("program", ["flow", "agent"])
one_channel = pytest.mark.parametrize("say", ["http"], indirect=True)


def writes(world):
    return [r.tool for r in world.requests if r.tool != "quote"]


@any_status
async def test_confirm_settles_only_a_request_that_is_open(rig, world, reach, say, status):
    go_on = await reach(status)
    verdict = await say("confirm", decision="approve")
    view = await go_on()
    if status == "waiting":
        assert (verdict, view.outcome, writes(world)) == (APPLIED, "shipped", ["book", "ship"])
    else:
        assert (verdict["reason"], view.step, writes(world)) == (
            "no_open_request",
            "ship",
            ["book"],
        )


@any_status
async def test_modify_reruns_the_current_step(rig, world, reach, say, status):
    go_on = await reach(status)
    assert await say("modify", new_params=MOVE) == APPLIED
    assert [request.arguments for request in (await go_on()).requests] == [NEW]
    quoted = {"queued": [NEW], "running": [OLD, NEW], "waiting": [OLD]}[status]
    assert ([r.body for r in world.requests_to("quote")], writes(world)) == (quoted, ["book"])


@any_status
async def test_override_skips_the_current_step(rig, world, reach, say, status):
    go_on = await reach(status)
    assert await say("override", result=99) == APPLIED
    if (await go_on()).requests:
        assert await say("confirm", decision="approve") == APPLIED
    price, ran = (5, ["book"]) if status == "waiting" else (99, ["book", "ship"])
    assert ((await rig.at_rest()).output["price"], writes(world)) == (price, ran)


@any_status
@any_program
async def test_abort_stops_and_undoes(rig, world, reach, say, status, program):
    go_on = await reach(status, program)
    assert await say("abort", comment="wrong customer") == APPLIED
    view = await rig.reaches("aborted")
    assert (view.error.detail, view.requests) == ("aborted by alice: wrong customer", [])
    assert await go_on() == view
    assert writes(world) == (["book", "unbook"] if status == "waiting" else [])
    assert (await say("modify", new_params=MOVE))["reason"] == "finished"


async def test_abort_without_undo_reports_the_writes_still_in_effect(rig, world, reach, say):
    await reach()
    assert await say("abort", undo=False) == APPLIED
    left = (await rig.reaches("aborted")).not_undone
    assert ([(e.tool, e.arguments) for e in left], writes(world)) == ([("book", OLD)], ["book"])


async def test_abort_cancels_a_model_call_in_flight(rig, say):
    started, hung_up = asyncio.Event(), asyncio.Event()

    async def never_answer(reader, writer):
        await reader.readline()
        started.set()
        await reader.read()
        hung_up.set()
        writer.close()

    async with await asyncio.start_server(never_answer, "127.0.0.1") as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        rig.lease = "10m"  # The worker must learn of the abort from a nudge, not a renewal.
        await rig.start(model={"url": url, "context_tokens": 8000})
        await rig.client().submit("agent", "Go.", task_id="t")
        await until(started.is_set)
        assert await say("abort") == APPLIED
        await until(hung_up.is_set)
        assert (await rig.at_rest()).status == "aborted"


@any_program
async def test_modify_rewinds_to_an_earlier_step_and_undoes_what_followed(
    rig, world, reach, say, program
):
    await reach("waiting", program)
    assert await say("modify", target_step="book", new_params=MOVE) == APPLIED
    assert [request.tool for request in (await rig.at_rest()).requests] == ["ship"]
    first, undo, second = world.requests[1:]
    assert (first.body, undo.body["arguments"], second.body) == (OLD, OLD, NEW)
    assert (undo.tool, len({first.key, undo.key, second.key})) == ("unbook", 3)


@any_program
async def test_changed_arguments_need_a_new_approval(rig, world, reach, say, program):
    (old,) = (await (await reach("waiting", program))()).requests
    assert await say("modify", "bob", new_params=MOVE) == APPLIED
    (new,) = (await rig.at_rest()).requests
    stale = await say("confirm", decision="approve", request_id=old.request_id)
    assert (stale["reason"], new.arguments, world.requests_to("ship")) == (
        "no_open_request",
        NEW,
        [],
    )

    edit = {
        "new_params": {"address": "Third St"},
        "decision": "approve",
        "request_id": new.request_id,
    }
    assert (await say("modify", "bob", **edit))["reason"] == "not_entitled"
    assert await say("modify", **edit) == APPLIED
    assert (await rig.at_rest()).status == "succeeded"
    assert [request.body["address"] for request in world.requests_to("ship")] == ["Third St"]


async def test_a_model_cannot_repeat_an_ordinary_write_that_a_person_changed(rig, world, reach):
    await reach("waiting", "agent")
    world.model = lambda _: calls("book", **OLD)
    assert await rig.client().modify("t", MOVE, target_step="book")
    assert [(r.tool, r.arguments) for r in (await rig.at_rest()).requests] == [("book", OLD)]
    assert [request.body for request in world.requests_to("book")] == [OLD, NEW]


@pytest.mark.parametrize(("status", "turn"), [("running", 0), ("waiting", 2)])
async def test_the_model_is_told_of_an_override(rig, world, reach, say, status, turn):
    await reach(status, "agent")
    assert await say("override", result="done by phone") == APPLIED
    await rig.at_rest()
    told = [m["content"] for m in world.prompts[-1]["messages"] if m["role"] == "tool"]
    assert told[turn].startswith("done by phone\nA person (alice) skipped this call")
    assert world.requests_to("ship") == []


@one_channel
async def test_modify_zeroes_the_retry_count(rig, world, reach, say):
    await reach("queued", tools=parcel_tools(rig, retries=1))
    world.tools["book"] = lambda _: web.Response(status=429, headers={"Retry-After": "60"})
    await rig.run("worker")
    assert "retry of book" in (await rig.reaches("waiting")).waiting_for.reason
    world.tools["book"] = lambda _: web.Response(status=429)
    assert await say("modify", new_params=MOVE) == APPLIED
    await rig.reaches("failed")
    assert [request.body for request in world.requests_to("book")] == [OLD, NEW, NEW]


@any_program
async def test_a_refusal_says_why_and_changes_nothing(rig, world, reach, say, program):
    tools = parcel_tools(rig)
    del tools["book"]["undo"]
    before = await (await reach("waiting", program, tools))()
    for kind, fields, reason, detail in [
        ("modify", {"new_params": {"weight": 3}}, "not_modifiable", "'weight'"),
        ("modify", {"new_params": {"tool": "book"}}, "not_modifiable", "'tool'"),
        ("modify", {"new_params": {"adress": "x"}}, "not_modifiable", "did you mean 'address'"),
        ("modify", {"new_params": {"address": 7}}, "invalid", "address"),
        ("modify", {"target_step": "bok"}, "unknown_step", "did you mean 'book'"),
        ("modify", {"target_step": "quote", "new_params": MOVE}, "cannot_undo", "book"),
        ("override", {"target_step": "book"}, "already_done", "book"),
        ("confirm", {"decision": "happened"}, "wrong_decision", "approve, reject"),
        ("confirm", {}, "invalid", "decision"),
        ("confirm", {"decision": "approve", "new_params": MOVE}, "invalid", "new_params"),
        ("pause", {}, "invalid", "intervention_type"),
        ("abort", {"task_id": "nobody"}, "unknown_task", ""),
        ("abort", {"tenant": "globex"}, "wrong_tenant", "globex"),
        ("abort", {"who": "app"}, "not_entitled", "operator"),
        ("abort", {"expires_at": ago(seconds=1).isoformat()}, "expired", "expired at"),
    ]:
        verdict = await say(kind, **fields)
        assert verdict["reason"] == reason and detail in verdict["detail"], (fields, verdict)
    assert (await rig.at_rest(), writes(world)) == (before, ["book"])


@any_program
async def test_during_a_write_only_abort_is_accepted_and_it_undoes_afterwards(
    rig, world, reach, say, program
):
    await reach("queued", program)
    release = world.hold("book")
    await rig.run("worker")
    await until(lambda: world.requests_to("book"))
    assert (await say("modify", new_params=MOVE))["reason"] == "write_unsettled"
    assert (await say("override"))["reason"] == "write_unsettled"
    assert await say("abort") == APPLIED
    assert ((await rig.client().get("t")).status, writes(world)) == ("undoing", ["book"])
    release.set()
    assert ((await rig.reaches("aborted")).not_undone, writes(world)) == ([], ["book", "unbook"])


@pytest.mark.parametrize(
    ("age", "expires_in", "reason"), [(290, None, None), (310, None, "expired"), (310, 60, None)]
)
async def test_a_message_lasts_five_minutes_from_its_timestamp(rig, reach, age, expires_in, reason):
    await reach()
    deadline = expires_in and ago(seconds=-expires_in).isoformat()
    body = {"agent_id": "t", "intervention_type": "abort", "expires_at": deadline}
    system = await rig.amqp()
    verdict = await system.ask("interventions", body, timestamp=ago(seconds=age))
    assert (verdict["applied"], verdict.get("reason")) == (reason is None, reason)


async def test_a_message_older_than_the_request_must_name_it(rig, world, reach):
    (request,) = (await (await reach())()).requests
    body = {"task_id": "t", "intervention_type": "confirm", "decision": "approve"}
    body |= {"approver_id": "alice"}
    system, early = await rig.amqp(), ago(seconds=60)
    verdict = await system.ask("interventions", body, timestamp=early)
    assert (verdict["reason"], world.requests_to("ship")) == ("ambiguous_request", [])
    named = body | {"request_id": request.request_id}
    assert await system.ask("interventions", named, timestamp=early) == APPLIED


@pytest.mark.parametrize(
    ("say", "identity"),
    [
        ("http", {"intervention_id": "i1"}),
        ("amqp", {"intervention_id": "i1"}),
        ("http", {"message_id": "m1"}),
        ("amqp", {"message_id": "m1"}),
        ("http", {}),  # The body identifies it. AMQP is left out, as its client always sets an id.
    ],
    indirect=["say"],
)
async def test_a_resend_gets_the_first_verdict_and_does_nothing(rig, world, reach, say, identity):
    await reach()
    for _ in range(3):
        assert await say("modify", target_step="book", new_params=MOVE, **identity) == APPLIED
        await rig.at_rest()
    assert (writes(world), len(await rig.events("intervened"))) == (["book", "unbook", "book"], 1)
    if identity:
        assert (await say("abort", **identity))["reason"] == "id_reused"


async def test_a_refused_approval_is_still_refused_when_it_comes_again(rig, world, reach, say):
    go_on = await reach("queued")
    first = await say("confirm", decision="approve", intervention_id="i1")
    await go_on()
    assert await say("confirm", decision="approve", intervention_id="i1") == first
    assert (first["reason"], world.requests_to("ship")) == ("no_open_request", [])


async def test_of_simultaneous_decisions_exactly_one_counts(rig, world, reach):
    (request,) = (await (await reach())()).requests
    del rig.ports["intervention"]
    other = await rig.spawn("intervention")
    async with handrail.AsyncClient(other.url, KEYS["alice"]) as elsewhere:
        votes = [(c, d) for d in ["approve", "reject"] * 4 for c in (elsewhere, rig.client())]
        verdicts = await asyncio.gather(
            *(client.confirm("t", vote, request_id=request.request_id) for client, vote in votes)
        )
    (winner,) = [vote for (_, vote), verdict in zip(votes, verdicts, strict=True) if verdict]
    await rig.at_rest()
    assert writes(world) == ["book", "ship" if winner == "approve" else "unbook"]
    assert len(await rig.events("intervened")) == len(votes)


async def test_every_verdict_is_in_the_journal(rig, reach, say):
    await reach()
    start = ago(seconds=1).timestamp() * 1000
    refusal = await say("confirm", "bob", decision="approve")
    await say("confirm", decision="approve", comment="checked by phone")
    await rig.at_rest()
    await say("abort", "carol")
    events = await rig.events("intervened")
    assert [(e["by"], e["channel"], e["applied"], e.get("reason")) for e in events] == [
        ("bob", say.channel, False, "not_entitled"),
        ("alice", say.channel, True, None),
        ("carol", say.channel, False, "finished"),
    ]
    assert events[0]["detail"] == refusal["detail"]
    assert events[1]["message"]["comment"] == "checked by phone"
    assert all(start < e["at"] < start + 600_000 for e in events)


async def test_over_http_the_key_says_who_decides(rig, reach):
    await reach()
    assert (await rig.client("bob").approve("t", approver_id="alice")).reason == "not_entitled"


async def test_the_blocking_client_intervenes(rig, reach):
    await reach()

    def steer():
        urls = {"url": rig.urls["intake"], "intervention_url": rig.urls["intervention"]}
        with handrail.Client(api_key=KEYS["alice"], **urls) as client:
            assert client.modify("t", MOVE, approve=True)
            return client.get("t", wait=30)

    assert (await asyncio.to_thread(steer)).output == {"address": "New St", "price": 5}
