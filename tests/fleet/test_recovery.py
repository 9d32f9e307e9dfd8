"""Tests that no task is lost and no write repeated when workers are slow, stopped or killed."""

import asyncio
import os
import signal
from collections import Counter

import pytest

from support.waiting import until
from support.world import calls, says

pytestmark = pytest.mark.usefixtures("no_leftovers")


async def submit_many(rig, names):
    caller = await rig.amqp()
    for start in range(0, len(names), 100):
        tasks = [{"task_id": n, "agent": "agent", "input": n} for n in names[start : start + 100]]
        await asyncio.gather(*(caller.send("tasks", task, reply_to=None) for task in tasks))


def numbered(count):
    return [str(number) for number in range(count)]


def one_call_each(world, call_for):
    """Scripts the model to make the call that `call_for` picks for the input, and then answer."""

    def model(body):
        last = body["messages"][-1]
        return says("Done.") if last["role"] == "tool" else call_for(last["content"])

    world.model = model


def writes(world, *tools):
    return Counter(request.task_id for request in world.requests if request.tool in tools)


async def test_sigkill_among_a_thousand_tasks_loses_none_and_repeats_no_write(rig, world):
    names, gate, held = numbered(1000), asyncio.Event(), []

    async def write(request):
        if len(world.requests) > 300 and not gate.is_set():
            held.append(request)
            await gate.wait()

    def happened(task_id):
        return task_id in writes(world, "pay", "ship")

    one_call_each(world, lambda name: calls("pay" if int(name) % 2 else "ship"))
    world.tools = {"pay": write, "ship": write}
    world.tools["ledger"] = lambda request: {"happened": happened(request.task_id)}
    rig.lease = "3s"
    tools = rig.tool("pay", reconcile="ledger", timeout="5s") | rig.tool("ship", timeout="5s")
    await rig.start(tools, workers=0)
    victim, *_ = await asyncio.gather(*(rig.spawn("worker", "--concurrency", "30") for _ in "abc"))
    submitting = asyncio.create_task(submit_many(rig, names))

    await until(lambda: len(held) > 80)  # The other two workers can hold only 60 calls.
    os.kill(victim.process.pid, signal.SIGKILL)
    gate.set()
    await submitting

    async def a_person_has_settled_the_rest():
        for view in await rig.tasks("waiting"):
            for request in view.requests:
                assert request.kind == "unknown_outcome"
                # The ledger settles every `pay` that happened. Its "no" is not believed, because
                # the killed worker's request might still arrive.
                assert request.tool == "ship" or not happened(view.task_id)
                decision = "happened" if happened(view.task_id) else "retry"
                await rig.client().confirm(view.task_id, decision, request_id=request.request_id)
                asked.append(view.task_id)
        return await rig.stored.count("succeeded") == len(names)

    asked = []
    await until(a_person_has_settled_the_rest, timeout=120)
    assert writes(world, "pay", "ship") == Counter(names)
    assert asked and world.requests_to("ledger")


@pytest.mark.parametrize("level", ["read", "write"])
async def test_a_call_that_lasts_three_leases_is_made_once(rig, world, level):
    module = f"""
        import asyncio, time, handrail
        made = []

        @handrail.tool(level="{level}")
        async def awaiting():
            made.append("awaiting")
            await asyncio.sleep(3)

        @handrail.tool(level="{level}")
        def blocking():
            made.append("blocking")
            time.sleep(3)
    """
    names, rig.lease = ["awaiting", "blocking"], "1s"
    one_call_each(world, calls)
    await rig.start(python=module, agent={"tools": names}, workers=2)
    await submit_many(rig, names)
    await rig.all_succeed(2)
    assert sorted(rig.module.made) == names


async def test_a_paused_worker_neither_repeats_its_write_nor_loses_the_outcome(rig, world):
    world.script(calls("pay"), says("Done."))
    release, rig.lease = world.hold("pay", {"receipt": 7}), "1s"
    await rig.start(rig.tool("pay", timeout="1m"), workers=0)
    paused = await rig.spawn("worker")
    await rig.client().submit("agent", "Go.", task_id="t")
    await until(lambda: world.requests)
    os.kill(paused.process.pid, signal.SIGSTOP)
    await rig.run("worker")
    assert "pay to settle" in (await rig.reaches("waiting")).waiting_for.reason

    release.set()
    os.kill(paused.process.pid, signal.SIGCONT)
    assert (await rig.at_rest()).status == "succeeded"
    assert (world.called, len(world.prompts)) == (["pay"], 2)
    assert world.prompts[-1]["messages"][-1]["content"] == '{"receipt":7}'
    assert await rig.metric(paused, "handrail_leases_lost_total") == 1


async def test_a_paused_worker_does_not_act_on_a_reply_that_was_overtaken(rig, world):
    release, rig.lease = asyncio.Event(), "1s"

    async def late(_):
        await release.wait()
        return calls("pay", amount=900)

    world.model = late
    await rig.start(rig.tool("pay"), workers=0)
    paused = await rig.spawn("worker")
    await rig.client().submit("agent", "Go.", task_id="t")
    await until(lambda: world.prompts)
    os.kill(paused.process.pid, signal.SIGSTOP)
    world.script(calls("pay", amount=10), says("Done."))
    release.set()
    await rig.run("worker")
    assert (await rig.at_rest()).status == "succeeded"

    os.kill(paused.process.pid, signal.SIGCONT)
    await until(lambda: rig.metric(paused, "handrail_leases_lost_total"))
    assert [request.body for request in world.requests] == [{"amount": 10}]


async def test_a_task_waits_visibly_for_a_worker_that_has_its_tool(rig, world):
    world.script(calls("pay"), says("Done."))
    await rig.start(rig.tool("pay", retries=0), workers=0)
    complete = rig.project
    rig.configure()
    outdated = await rig.run("worker")
    await rig.client().submit("agent", "Go.", task_id="t")
    assert (await rig.reaches("waiting")).waiting_for.reason == "a worker that has tool pay"
    assert await rig.events("call_started") == []

    await outdated.stop()
    rig.project = complete
    await rig.run("worker")
    assert ((await rig.at_rest()).status, world.called) == ("succeeded", ["pay"])


async def test_a_task_that_kills_its_workers_fails_and_its_neighbours_finish(rig, world):
    module = """
        import asyncio, os, handrail

        @handrail.tool(level="read")
        async def poison():
            await asyncio.sleep(0.1)
            os._exit(77)

        @handrail.tool(level="read")
        async def wholesome():
            await asyncio.sleep(0.3)
    """
    neighbours, rig.lease = numbered(3), "500ms"
    one_call_each(world, lambda name: calls("poison" if name == "t" else "wholesome"))
    await rig.start(python=module, agent={"tools": ["poison", "wholesome"]}, workers=0)
    for name in ("t", *neighbours):
        await rig.client().submit("agent", name, task_id=name)
    worker = rig.launch("worker")

    async def all_have_ended():
        nonlocal worker
        if not worker.process.alive:
            assert worker.process.kill() == 77, worker.process.tail()
            worker = rig.launch("worker")
        return all(view.at_rest for view in await rig.tasks())

    await until(all_have_ended, timeout=120)
    view = await rig.at_rest()
    assert (view.status, view.error.reason) == ("failed", "kills_workers")
    assert sorted(view.task_id for view in await rig.tasks("succeeded")) == neighbours


async def test_a_rolling_restart_finishes_writes_and_hands_over_the_rest(rig, world):
    names, rig.lease = numbered(100), "1h"  # No task may depend on a lease running out.
    world.script(calls("pay"), calls("ship"), says("Done."))
    release = world.hold("pay")
    await rig.start(rig.tool("pay", timeout="1m") | rig.tool("ship"), workers=0)
    old = await rig.spawn("worker", "--concurrency", "20", "--grace", "0")
    await submit_many(rig, names)
    await until(lambda: len(world.requests) == 20)
    await rig.run("worker", concurrency=20)

    async def it_is_draining():
        return not await rig.is_ready(old)

    os.kill(old.process.pid, signal.SIGTERM)
    await until(it_is_draining)
    release.set()
    await asyncio.to_thread(old.process.finish)
    await rig.all_succeed(len(names))
    assert writes(world, "pay") == writes(world, "ship") == Counter(names)
    assert [e for name in names for e in await rig.events("call_unknown", task_id=name)] == []


async def test_sigterm_does_not_wait_for_a_read_that_is_stuck(rig, world):
    module = """
        import os, threading, handrail

        @handrail.tool(level="read", timeout="1h")
        def look():
            if os.getpid() != %d:
                threading.Event().wait()
    """
    world.script(calls("look"), says("Done."))
    rig.lease = "1h"
    await rig.start(python=module % os.getpid(), agent={"tools": ["look"]}, workers=0)
    old = await rig.spawn("worker", "--grace", "0.1")
    await rig.client().submit("agent", "Go.", task_id="t")
    await until(lambda: rig.events("call_started"))

    assert await asyncio.to_thread(old.process.stop) == 0
    assert (await rig.client().get("t")).status == "queued"
    await rig.run("worker")
    assert (await rig.at_rest()).status == "succeeded"
