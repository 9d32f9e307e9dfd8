"""Tests that no tool or task can make a worker hang, or make another task fail."""

import os
import signal

import psutil
import pytest

from handrail.worker import run
from support.waiting import until
from support.world import calls, says

POISON = """
    import os, handrail

    @handrail.tool(timeout="100ms", reconcile=lambda: None)
    async def pay():
        os.kill(os.getpid(), 9)
"""


def is_dead(replica):
    try:
        return psutil.Process(replica.process.pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_a_write_that_kills_workers_fails_although_its_reconcile_works(rig, world):
    world.script(calls("pay"), says("Paid."))
    rig.lease = "1s"
    await rig.start(python=POISON, agent={"tools": ["pay"]}, workers=0)
    await rig.enqueue(["t"])
    workers = [rig.launch("worker")]

    async def has_ended():
        if is_dead(workers[-1]):
            workers.append(rig.launch("worker"))
        view = await rig.client().get("t")
        return view.at_rest and view

    view = await until(has_ended, timeout=120)
    assert (view.error.reason, len(workers)) == ("kills_workers", 6)


LEFT_BEHIND = """
    import asyncio, threading, handrail
    kept = []

    async def for_ever():
        while True:
            try:
                await asyncio.sleep(60)
            except asyncio.CancelledError:
                pass

    @handrail.tool
    async def thread():
        threading.Thread(target=threading.Event().wait).start()

    @handrail.tool
    async def task():
        kept.append(asyncio.create_task(for_ever()))
"""


@pytest.mark.parametrize("tool", ["thread", "task"])
async def test_a_worker_exits_whatever_a_tool_has_left_running(rig, world, tool):
    world.script(calls(tool), says("Done."))
    await rig.start(python=LEFT_BEHIND, agent={"tools": [tool]}, workers=0)
    worker = await rig.spawn("worker")
    assert (await rig.submit()).status == "succeeded"
    os.kill(worker.process.pid, signal.SIGTERM)
    await until(lambda: is_dead(worker))


RECKLESS = """
    import asyncio, multiprocessing, sys, threading, time, handrail

    async def leave():
        sys.exit(1)

    @handrail.tool(level="read", retries=0)
    async def exits():
        await asyncio.gather(leave())

    @handrail.tool(level="read")
    def forks():
        ready = multiprocessing.Event()
        child = multiprocessing.Process(target=lambda: ready.set() or time.sleep(60))
        child.start()
        ready.wait()
        child.terminate()
        child.join()

    @handrail.tool(level="read", timeout="100ms", clean=lambda _: threading.Event().wait())
    def cleans():
        return "raw"

    @handrail.tool(level="read")
    async def crowds():
        for _ in range(64):
            asyncio.get_running_loop().run_in_executor(None, threading.Event().wait)
        return await asyncio.to_thread(str, "reached")
"""


async def test_a_reckless_tool_neither_ends_nor_blocks_its_worker(rig, world):
    tools = ["exits", "forks", "cleans", "crowds"]
    world.script(*map(calls, tools), says("Done."))
    await rig.start(python=RECKLESS, agent={"tools": tools}, workers=0)
    worker = await rig.spawn("worker")
    assert (await rig.submit()).output == "Done."
    assert len(await rig.events("call_succeeded")) == 3
    assert await rig.is_ready(worker)


async def test_a_fault_in_the_engine_makes_the_task_wait_and_blames_no_crash(rig, monkeypatch):
    await rig.start()
    with monkeypatch.context() as patch:
        patch.setattr(run, "RETRY_BROKEN_AFTER", 100)
        patch.setattr(run, "advance", lambda *_: 1 / 0)
        await rig.enqueue(["t"])
        (view,) = await rig.parked(1)
        assert "ZeroDivisionError in Handrail itself" in view.waiting_for.reason
    assert (await rig.at_rest()).status == "succeeded"


async def test_reading_again_after_a_write_is_progress(rig, world):
    reads = [calls("look", order=n) for n in range(3)]
    world.script(*reads, calls("cancel", order=0), *reads[1:], says("Done."))
    await rig.start(rig.tool("look", "read") | rig.tool("cancel"))
    view = await rig.submit()
    assert (view.output, view.error, await rig.events("repeat_noticed")) == ("Done.", None, [])


DRAFTING = """
    from handrail import Agent, End, Next, State, Workflow

    class Ticket(State):
        text: str
        reply: str = ""

    def build(name, checked):
        flow = Workflow(name, Ticket)
        flow.step("draft", Agent("writer", "Help.", input="{text}"), into="reply")
        if checked:
            flow.step("check", lambda ticket: Next().set(reply="Withheld."))
        flow.step("done", End("answered", output=["reply"]))
        return flow

    checked, unchecked = build("checked", True), build("unchecked", False)
"""


@pytest.mark.parametrize(("flow", "streams"), [("checked", False), ("unchecked", True)])
async def test_tokens_are_not_streamed_while_a_later_step_may_withhold_them(
    rig, world, flow, streams
):
    await rig.start(python=DRAFTING, model={"stream": True})
    await rig.submit({"text": "Hello."}, flow)
    assert world.prompts[0].get("stream", False) == streams
