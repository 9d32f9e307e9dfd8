"""Tests that a write which may still be running is neither repeated nor reported as done."""

import asyncio
import os
import signal

import pytest
from aiohttp import web

from support.waiting import until
from support.world import calls, says

FUNCTIONS = """
    import asyncio, threading, handrail
    release, payments = threading.Event(), []

    def sdk():
        release.wait(30)
        payments.append("paid")

    async def threaded():
        await asyncio.to_thread(sdk)

    async def impatient():
        await asyncio.wait_for(asyncio.to_thread(sdk), 0.01)

    async def stubborn():
        while not release.is_set():
            try:
                await asyncio.sleep(0.01)
            except asyncio.CancelledError:
                pass
        payments.append("paid")

    found = {"timeout": "200ms", "reconcile": lambda: payments[0] if payments else None}
    tools = [handrail.tool(each, **found) for each in (threaded, impatient, stubborn)]
    threaded, impatient, stubborn = tools
"""


async def sent(rig):
    return sum("key" in event for event in await rig.events("call_started"))


@pytest.mark.parametrize("tool", ["threaded", "impatient", "stubborn"])
async def test_an_async_write_that_may_still_run_goes_to_a_person(rig, world, tool):
    world.script(calls(tool), says("Paid."))
    await rig.start(python=FUNCTIONS, agent={"tools": [tool]})
    (request,) = (await rig.submit()).requests
    rig.module.release.set()
    assert "It may still be running" in request.text
    await until(lambda: rig.module.payments)

    # The person looked too early, so `reconcile` is asked once more.
    assert await rig.client().confirm("t", "retry")
    assert ((await rig.at_rest()).status, await sent(rig)) == ("succeeded", 1)


async def silence(_):
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("first", "promise", "status"),
    [
        (silence, {}, "waiting"),
        (lambda _: web.Response(status=502), {}, "waiting"),
        (lambda _: web.Response(status=504), {}, "waiting"),
        (lambda _: web.Response(status=500), {}, "succeeded"),
        (silence, {"settles_within": "300ms"}, "succeeded"),
    ],
)
async def test_reconcile_rules_out_a_write_only_once_the_service_has_stopped_working_on_it(
    rig, world, first, promise, status
):
    world.script(calls("pay"), says("Paid."))
    world.tools["pay"] = lambda r: first(r) if len(world.requests_to("pay")) == 1 else {"ok": True}
    world.tools["find"] = lambda _: {"happened": False}
    await rig.start(rig.tool("pay", timeout="200ms", reconcile="find", **promise))
    assert (await rig.submit()).status == status
    assert len(world.requests_to("pay")) == (2 if status == "succeeded" else 1)


SLOW = """
    import pathlib, subprocess, time, handrail
    began = pathlib.Path(__file__).with_name("began")

    @handrail.tool(timeout="2s", reconcile=lambda: None)
    def pay(ctx: handrail.Context, child: bool):
        if ctx.attempt == 1:
            if child:
                wait = 'until [ -e "$0.end" ]; do sleep 0.05; done'
                subprocess.Popen(["sh", "-c", wait, began])
            began.touch()
            time.sleep(60)
"""


@pytest.mark.parametrize(
    ("fate", "child", "status"),
    [("SIGKILL", False, "succeeded"), ("SIGKILL", True, "waiting"), ("SIGSTOP", False, "waiting")],
)
async def test_a_lost_workers_write_is_repeated_only_if_it_is_known_to_have_stopped(
    rig, world, fate, child, status
):
    world.script(calls("pay", child=child), says("Paid."))
    rig.lease = "1s"
    await rig.start(python=SLOW, agent={"tools": ["pay"]}, workers=0)
    worker = await rig.spawn("worker")
    await rig.enqueue(["t"])
    try:
        await until((rig.directory / "began").exists)
        os.kill(worker.process.pid, getattr(signal, fate))
        await rig.run("worker")
        assert ((await rig.at_rest()).status, await sent(rig)) == (
            status,
            1 + (status == "succeeded"),
        )
    finally:
        (rig.directory / "began.end").touch()


BOOKING = """
    from handrail import End, State, Workflow, tool
    seen = []

    class Trip(State):
        room: str
        ref: str = ""

    @tool(undo=lambda result: seen.append(result))
    def book(room: str):
        return object()

    @tool
    def mail(ref: str):
        seen.append(ref)

    trip = Workflow("trip", Trip)
    trip.step("book", book, into="ref")
    trip.step("mail", mail)
    trip.step("done", End("booked"))
"""


async def test_a_result_that_cannot_be_recorded_is_not_replaced_by_a_note(rig):
    await rig.start(python=BOOKING)
    view = await rig.submit({"room": "A"}, "trip")
    assert (view.error.reason, rig.module.seen) == ("result_lost", [])
    assert [left.why for left in view.not_undone] == [
        "its undo needs its result, which could not be recorded"
    ]


HIDDEN = """
    import asyncio, handrail
    ran = []

    def steps():
        ran.append("steps")
        yield

    async def later():
        ran.append("later")

    @handrail.tool(timeout="100ms")
    def wrapped():
        return steps()

    @handrail.tool
    async def forgetful():
        return later()

    @handrail.tool(timeout="100ms")
    async def nested():
        return {"receipt": asyncio.sleep(0)}

    @handrail.tool(timeout="100ms", reconcile=lambda: [])
    def unsure():
        raise ConnectionResetError

    @handrail.tool(level="read")
    def endless():
        while True:
            yield "x" * 1000
"""


async def test_work_that_a_write_returns_unstarted_is_run_or_not_reported_as_done(rig, world):
    world.script(calls("forgetful"), calls("wrapped"), says("Done."))
    await rig.start(python=HIDDEN, agent={"tools": ["forgetful", "wrapped"]})
    (request,) = (await rig.submit()).requests
    assert ("returned a generator" in request.text, rig.module.ran) == (True, ["later"])


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        ({"base": {"errcode": 0}}, "call_succeeded"),
        ({"base": {"errcode": 40001}}, "call_failed"),
        ({"base": {"errcode": False}}, "call_failed"),
        ("<html>", "call_unknown"),
    ],
)
async def test_a_refusal_under_http_200_is_no_success(rig, world, reply, outcome):
    world.script(calls("send"), says("Done."))
    world.tools["send"] = lambda _: reply
    await rig.start(rig.tool("send", http={"succeeds_if": {"base.errcode": 0}}))
    await rig.enqueue(["t"])
    found = await until(lambda: rig.events("call_succeeded", "call_failed", "call_unknown"))
    assert found[0]["type"] == outcome


@pytest.mark.filterwarnings("ignore:coroutine 'sleep' was never awaited")
@pytest.mark.parametrize("tool", ["nested", "unsure"])
async def test_work_that_is_not_known_to_have_run_goes_to_a_person(rig, world, tool):
    world.script(calls("endless"), calls(tool), says("Done."))
    await rig.start(python=HIDDEN, agent={"tools": ["endless", tool]})
    assert (await rig.submit()).requests[0].kind == "unknown_outcome"
    assert "yielded over" in (await rig.events("call_failed"))[0]["error"]


ROUTES = """
    from handrail import End, State, Workflow
    from handrail.sdk.tools import Use
    class Job(State):
        n: int
    job = Workflow("job", Job)
    job.step("pay", Use("card", "wire"))
    job.step("done", End("done"))
"""


async def test_a_fork_asks_before_it_pays_with_another_tool(rig, world):
    world.tools["card"] = lambda _: web.Response(status=400)
    await rig.start(rig.tool("card") | rig.tool("wire"), python=ROUTES)
    await rig.submit({"n": 1}, "job")
    fork = await rig.client().fork("t")
    (request,) = (await rig.at_rest(fork.task_id)).requests
    assert ("wire {} was done" in request.text, world.called) == (True, ["card", "wire"])


@pytest.mark.parametrize(("level", "reason"), [("read", "tool_failed"), ("write", "result_lost")])
async def test_an_envelope_with_an_unknown_field_does_not_pass(rig, world, level, reason):
    world.tools["card"] = world.tools["wire"] = lambda _: {"stateUpdates": {"n": 2}}
    envelope = {"http": {"envelope": True}}
    await rig.start(
        rig.tool("card", level, **envelope) | rig.tool("wire", level, **envelope), python=ROUTES
    )
    error = (await rig.submit({"n": 1}, "job")).error
    assert (error.reason, "did you mean 'state_updates'" in error.detail) == (reason, True)


PARALLEL = """
    from handrail import End, State, Workflow
    class Job(State):
        n: int
    both = Workflow("both", Job)
    both.step("look", ["a", "b"])
    both.step("done", End("done"))
"""


async def test_reads_that_a_deploy_made_writes_run_one_at_a_time(rig, world):
    await rig.start(rig.tool("a", "read") | rig.tool("b", "read"), python=PARALLEL, workers=0)
    await rig.client("app").submit("both", {"n": 1}, task_id="t")
    await rig.reconfigure(rig.tool("a") | rig.tool("b"))
    await rig.run("worker")
    assert (await rig.at_rest()).status == "succeeded"
    kinds = [event["type"] for event in await rig.events("call_started", "call_succeeded")]
    assert kinds == ["call_started", "call_succeeded"] * 2


async def test_an_interrupted_read_that_a_deploy_made_a_write_goes_to_a_person(rig, world):
    world.script(calls("a"), says("Done."))
    world.hold("a")
    await rig.start(rig.tool("a", "read"))
    await rig.enqueue(["t"])
    await until(lambda: world.requests)
    await rig.workers[0].stop()
    await rig.reconfigure(rig.tool("a"))
    await rig.run("worker")
    assert ((await rig.at_rest()).requests[0].kind, world.called) == ("unknown_outcome", ["a"])
