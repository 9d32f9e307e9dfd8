"""Tests how much of a long task is stored, and what a model is shown of it."""

import asyncio
import contextlib
import itertools

import pytest
from click.testing import CliRunner

from handrail import HandrailError
from handrail.cli import main
from support.model_servers import OpenAiCompatible, Vllm
from support.rig import KEYS
from support.world import both, calls, says


async def test_stored_bytes_grow_in_step_with_the_task(rig, world):
    world.tools["find"] = lambda request: f"{request.body['n']} " + "x" * 5000
    await rig.start(rig.tool("find", "read", max_chars=100), agent={"limits": {"steps": 300}})
    grown = []
    for steps in (50, 200):
        world.script(*(calls("find", n=n) for n in range(steps)), says("Done."))
        before = await stored_bytes(rig)
        assert (await rig.submit(task_id=str(steps))).output == "Done."
        grown.append(await stored_bytes(rig) - before)
    assert 50 * 5000 < grown[0] < 50 * 7500
    assert 3.5 < grown[1] / grown[0] < 4.5


async def stored_bytes(rig):
    keys = await rig.stored.keys("*")
    return sum([await rig.redis.memory_usage(key, samples=0) or 0 for key in keys])


async def test_no_context_size_separates_a_result_from_its_call(rig, world):
    sizes = [*range(500, 4000, 350)]

    def turns():
        numbers = itertools.count()
        asked = [
            both(*(calls("find", n=next(numbers)) for _ in range(n % 3 + 1))) for n in range(8)
        ]
        return [*asked, "Done."]

    world.tools["find"] = lambda request: "word " * 40 * (request.body["n"] % 5 + 1)
    async with contextlib.AsyncExitStack() as stack:
        servers = {f"s{size}": await stack.enter_async_context(Vllm(size)) for size in sizes}
        for server in servers.values():
            server.script(*turns())
        await rig.start(
            rig.tool("find", "read"),
            models={n: {"kind": "openai", "url": s.url, "name": "m"} for n, s in servers.items()},
            agents={name: {"model": name, "tools": ["find"]} for name in servers},
        )
        views = await asyncio.gather(*(rig.submit(agent=name, task_id=name) for name in servers))
    assert [view.output for view in views] == ["Done."] * len(sizes)
    assert [server.refusals for server in servers.values()] == [[]] * len(sizes)
    assert len(world.requests) == 15 * len(sizes)
    assert all([await rig.events("condensed", task_id=name) for name in servers])


async def test_an_operator_can_see_exactly_what_the_model_saw(rig, world):
    world.tools["find"] = lambda request: {"z": 1.0, "a": "word " * 300}
    async with OpenAiCompatible(context=1500) as server:
        server.script(*(calls("find", z=n, a="重") for n in range(5)), "Done.")
        agent = {"instructions": "Help {{ requester }}."}
        await rig.start(rig.tool("find", "read"), agent=agent, model={"url": server.url})
        await rig.submit("\x1b[2JGo.", requester="bob")

    turns = await rig.client("alice").prompts("t")
    sent = [(body["messages"], body["tools"], True) for body in server.generations]
    assert [(turn["messages"], turn["tools"], turn["exact"]) for turn in turns] == sent
    assert await rig.events("condensed")
    with pytest.raises(HandrailError) as refused:
        await rig.client("app").prompts("t")
    assert refused.value.status == 403

    words = ["show", "t", "--prompt", "--url", rig.urls["intake"], "--key", KEYS["alice"]]
    printed = (await asyncio.to_thread(CliRunner().invoke, main, words)).stdout
    assert (printed.count("--- system\nHelp bob.\n"), "\x1b" in printed) == (6, False)
