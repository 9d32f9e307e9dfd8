"""Tasks that share a `conversation_id`."""

import asyncio

import pytest
from aiohttp import web

from support.rig import ACME
from support.waiting import until
from support.world import says

pytestmark = pytest.mark.usefixtures("tidy")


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


async def test_turns_run_in_order_and_see_the_last_few(rig, world, say):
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


async def test_conversations_are_apart(rig, say):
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


async def test_a_failed_turn_is_left_out(rig, world, say):
    echo = world.model
    world.model = lambda body: web.Response(status=400) if said(body)[-1] == "b" else echo(body)
    await rig.start()
    assert [await say(text) for text in "abc"][-1] == ["a", "A", "c"]


async def test_a_conversation_starts_afresh_after_a_silence(rig, say):
    async def is_forgotten():
        return not await rig.redis.keys(rig.key("talk:*"))

    await rig.start(agent={"conversation": {"idle": "100ms"}})
    await say("a")
    await until(is_forgotten)
    assert await say("b") == ["b"]


async def test_the_oldest_exchanges_go_when_the_context_is_full(rig, world, say):
    world.model = lambda body: says(said(body)[-1] * 600)
    await rig.start(model={"context_tokens": 800})
    shown = [await say(text) for text in "abcde"][-1]
    assert (shown[-3:], "a" in shown) == (["d", "d" * 600, "e"], False)
