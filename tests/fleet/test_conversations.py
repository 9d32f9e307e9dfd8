"""Tests tasks that share a `conversation_id`."""

import asyncio
import json
from datetime import UTC, datetime, timedelta

import pytest
from aiohttp import web

from handrail.util.hashing import digest
from support.rig import ACME
from support.waiting import until
from support.world import says

pytestmark = pytest.mark.usefixtures("no_leftovers")


def said(body):
    return [message["content"] for message in body["messages"][1:]]


@pytest.fixture(autouse=True)
def echo(world):
    world.model = lambda body: says(said(body)[-1].upper())


@pytest.fixture
def say(rig, world):
    async def shown_for(text, who="app", agent="agent", **options):
        options = {"conversation_id": "c", "wait": 30} | options
        await rig.client(who).submit(agent, text, task_id=text, **options)
        return said(world.prompts[-1]) if options["wait"] else None

    return shown_for


async def test_tasks_of_a_conversation_run_in_order_and_see_the_last_few(rig, world, say):
    release, echo = asyncio.Event(), world.model

    async def held(body):
        await release.wait()
        return echo(body)

    world.model = held
    await rig.start(agent={"conversation": {"keep": 2}}, workers=2)
    for text in "abcd":
        await say(text, wait=0)
    assert (await rig.client().get("d")).status == "waiting"
    release.set()
    await rig.all_succeed(4)
    assert ["".join(said(body)) for body in world.prompts] == ["a", "aAb", "aAbBc", "bBcCd"]
    assert all(turn["exact"] for turn in await rig.client().prompts("d"))


async def test_conversations_do_not_see_each_other(rig, say):
    tenants = {"acme": ACME, "other": {"api_keys": ["other-key"]}}
    agents = {name: {"instructions": "Help."} for name in ("agent", "second")}
    await rig.start(tenants=tenants, agents=agents)
    await say("secret", requester="ann")
    assert await say("a", requester="ben") == ["a"]
    assert await say("b") == ["b"]
    assert await say("c", "other-key", requester="ann") == ["c"]
    assert await say("d", requester="ann", conversation_id="another") == ["d"]
    assert await say("e", agent="second", requester="ann") == ["e"]
    assert await say("f", requester="ann") == ["secret", "SECRET", "f"]


async def test_a_failed_task_is_left_out_of_its_conversation(rig, world, say):
    echo = world.model
    world.model = lambda body: web.Response(status=400) if said(body)[-1] == "b" else echo(body)
    await rig.start()
    assert [await say(text) for text in "abc"][-1] == ["a", "A", "c"]


async def test_a_conversation_starts_afresh_after_a_silence(rig, say):
    async def is_forgotten():
        return not await rig.stored.keys("talk:*")

    await rig.start(agent={"conversation": {"idle": "100ms"}})
    await say("a")
    await until(is_forgotten)
    assert await say("b") == ["b"]


async def test_the_oldest_exchanges_go_when_the_context_is_full(rig, world, say):
    world.model = lambda body: says(said(body)[-1] * 600)
    await rig.start(model={"context_tokens": 800})
    shown = [await say(text) for text in "abcde"][-1]
    assert (shown[-3:], "a" in shown) == (["d", "d" * 600, "e"], False)


async def test_a_delayed_task_joins_its_conversation_at_its_start_time(rig, world, say):
    await rig.start()
    start = datetime.now(UTC) + timedelta(days=30)
    for text in "zy":
        await say(text, wait=0, start_at=start)
    waiting = (await rig.client().get("z")).waiting_for
    assert waiting.reason == "its start time"
    assert abs(waiting.until - start) < timedelta(seconds=1)
    assert (await rig.client().explain("z")).reasons[0].cause == "timer"
    assert await say("a") == ["a"]

    await bring_forward(rig)
    await rig.all_succeed(3)
    assert ["".join(said(body)) for body in world.prompts] == ["a", "aAz", "aAzZy"]


async def bring_forward(rig):
    """Makes every delayed task due, by changing its start time in its journal and in `starts`."""
    for member in await rig.redis.zrange(rig.key("starts"), 0, -1):
        task_id = member.decode().partition(":")[2]
        entry = json.loads((await rig.stored.entries(task_id))[0])
        entry["events"][0]["start_at"] = 1
        await rig.stored.replace_first_entry(json.dumps(entry), task_id)
        await rig.redis.zadd(rig.key("starts"), {member: 1})


KEYED = """
    import asyncio
    import handrail

    paid, release = [], asyncio.Event()

    class Order(handrail.State):
        account: str

    @handrail.tool
    async def pay(ctx: handrail.Context) -> None:
        paid.append(ctx.task_id)
        await release.wait()

    keyed = handrail.Workflow("keyed", Order, one_at_a_time="{account}")
    keyed.step("pay", pay)
    keyed.step("done", handrail.End("ok"))
"""


async def test_a_delayed_task_joins_its_serial_queue_only_at_its_start_time(rig):
    await rig.start(python=KEYED)
    paid, release = rig.module.paid, rig.module.release
    client, start = rig.client(), datetime.now(UTC) + timedelta(days=30)
    for name, start_at in {"later": start, "dropped": start, "now": None}.items():
        await client.submit("keyed", {"account": "a"}, task_id=name, start_at=start_at)
    await until(lambda: paid)
    assert await client.abort("dropped")
    assert await rig.redis.zcard(rig.key("starts")) == 1

    async def is_behind_the_other():
        return (await client.explain("later")).reasons[0].cause == "lane"

    await bring_forward(rig)
    await until(is_behind_the_other)
    assert paid == ["now"]
    release.set()
    await rig.reaches("succeeded", task_id="later")
    assert paid == ["now", "later"]


async def test_dry_runs_are_a_conversation_of_their_own(rig, say):
    await rig.start(agent={"conversation": {"keep": 1}})
    await say("a")
    await say("b", dry_run=True)
    assert await say("c", dry_run=True) == ["b", "B", "c"]
    assert await say("d") == ["a", "A", "d"]


async def test_a_dry_run_that_the_first_release_stored_among_real_tasks_is_left_out(rig, say):
    await rig.start()
    await say("a")
    await say("b", dry_run=True)
    talk = digest("agent", "c", None, None)
    assert await rig.redis.set(rig.key(f"talk:acme:{talk}"), "acme:b", get=True) == b"acme:a"
    await rig.stored.set_fields("b", talk=talk, previous="acme:a")
    assert await say("c") == ["a", "A", "c"]
