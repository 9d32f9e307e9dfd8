"""Tests that no task is accepted while Redis is nearly full, and that accepted tasks finish."""

import pytest

from support.waiting import until
from support.world import calls, says

pytestmark = pytest.mark.usefixtures("no_leftovers")


@pytest.fixture
async def leave_room(rig):
    async def so_many(size):
        used = (await rig.redis.info("memory"))["used_memory"]
        await rig.redis.config_set("maxmemory", int((used + size) / 0.75))

    yield so_many
    await rig.redis.config_set("maxmemory", 0)


async def flood(rig, text="Go."):
    for number in range(1000):
        body = {"task_id": str(number), "agent": "agent", "input": text}
        answer = await rig.request("POST", "/v1/tasks", json=body)
        if answer.status_code != 202:
            return number, answer
    raise AssertionError("intake never pushed back")


@pytest.mark.parametrize("text", ["Go.", "x" * 100_000])
async def test_a_flood_is_refused_and_all_that_was_accepted_finishes(rig, world, leave_room, text):
    world.script(calls("pay"), says("Done."))
    await rig.start(rig.tool("pay"), workers=0)
    await leave_room(2_000_000)

    accepted, answer = await flood(rig, text)

    assert (answer.status_code, answer.json()["reason"]) == (503, "store_full")
    assert answer.headers["Retry-After"] and accepted > 5
    again = {"task_id": "0", "agent": "agent", "input": text}
    assert (await rig.request("POST", "/v1/tasks", json=again)).status_code == 202
    await rig.run("worker")
    await rig.all_succeed(accepted)
    assert len(world.requests_to("pay")) == accepted


async def test_past_maxmemory_a_task_is_still_approved_and_finished(rig, world, leave_room):
    world.script(calls("look"), calls("pay"), says("Done."))
    tools = rig.tool("look", "read", cache={"fresh": "1m"}) | rig.tool("pay", "critical")
    await rig.start(tools, workers=0)
    await rig.enqueue(["t"])
    await rig.redis.config_set("maxmemory", 1)

    await rig.run("worker")
    await rig.at_rest()
    assert await rig.client().approve("t")

    await rig.reaches("succeeded")
    assert world.called == ["look", "pay"]
    await rig.redis.config_set("maxmemory", 0)


async def test_amqp_messages_wait_until_there_is_room(rig, leave_room):
    await rig.start(workers=0)
    await leave_room(200_000)
    await flood(rig)
    caller, refused = await rig.amqp(), await refusals(rig)

    await caller.send("tasks", {"task_id": "late", "agent": "agent", "input": "x" * 500_000})

    async def was_turned_back():
        return await refusals(rig) > refused

    await until(was_turned_back)
    await rig.redis.config_set("maxmemory", 0)
    await rig.run("worker")
    assert (await caller.reply())["status"] == "succeeded"


async def refusals(rig):
    return await rig.metric(rig.intake, 'handrail_submissions_total{result="no_memory"}')


WAITERS = """
    import handrail

    class Note(handrail.State):
        text: str

    slow = handrail.Workflow("slow", Note)
    slow.step("wait", handrail.Sleep("7d"))
    slow.step("done", handrail.End("ok"))
"""


async def submits(rig, agent, given):
    await rig.redis.delete(rig.key("forecast"))  # This makes intake measure the memory again.
    body = {"agent": agent, "input": given}
    return (await rig.request("POST", "/v1/tasks", json=body)).status_code == 202


async def test_large_tasks_do_not_make_waiting_ones_look_large(rig, world, leave_room):
    world.model = lambda body: says("y" * 200_000)
    await rig.start(python=WAITERS)
    for _ in range(100):
        await rig.client("app").submit("slow", {"text": "x"})
    await rig.parked(100)
    for name in "abcd":
        await rig.submit(task_id=name)
    await leave_room(5_000_000)

    assert await submits(rig, "slow", {"text": "x"})
    assert await submits(rig, "agent", "Go.")


async def test_a_backlog_that_will_grow_large_holds_back_only_its_own_agent(rig, world, leave_room):
    world.model = lambda body: says("y" * 200_000)
    await rig.start(python=WAITERS)
    for name in "abcd":
        await rig.submit(task_id=name)
    await rig.workers[0].stop()
    await rig.enqueue(range(50))
    await leave_room(5_000_000)

    assert not await submits(rig, "agent", "Go.")
    assert await submits(rig, "slow", {"text": "x"})
