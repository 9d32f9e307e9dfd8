"""Tests how the agent loop handles restarts, people and slow tools."""

import asyncio
import json

import pytest
from aiohttp import web

from support.waiting import until
from support.world import both, calls, says

pytestmark = pytest.mark.usefixtures("no_leftovers")


@pytest.mark.parametrize(("cycle", "made"), [(["a"], 3), (["a", "b"], 4)])
async def test_a_loop_is_stopped_early_even_across_a_restart(rig, world, cycle, made):
    held = asyncio.Event()

    async def model(body):
        turn = sum(message["role"] == "assistant" for message in body["messages"])
        if turn == made - 1 and not held.is_set():
            held.set()
            await asyncio.Event().wait()
        return calls(cycle[turn % len(cycle)])

    world.model = model
    await rig.start(rig.tool("a", "read") | rig.tool("b", "read"), agent={"limits": {"steps": 50}})
    await rig.client("app").submit("agent", "Go.", task_id="t")
    await held.wait()
    await rig.workers[0].stop()
    await rig.run("worker")

    view = await rig.at_rest()
    assert (view.status, view.error.reason, len(world.requests)) == ("failed", "no_progress", made)


async def test_a_partial_answer_is_marked_and_says_why(rig, world):
    world.script(calls("find", n=1), calls("find", n=2), says("Two of three."))
    await rig.start(rig.tool("find", "read"), agent={"limits": {"steps": 3}})
    view = await rig.submit()
    assert (view.status, view.partial, view.output) == ("succeeded", True, "Two of three.")
    assert view.error.reason == "step_limit"


async def test_a_stop_can_hand_over_to_a_person_who_advises_a_retry(rig, world):
    world.script(*[calls("find")] * 3, calls("find", archive=True), says("Found."))
    await rig.start(rig.tool("find", "read"), agent={"on_stop": "handoff"})
    (request,) = (await rig.submit()).requests
    assert (request.kind, "nothing new" in request.text) == ("failure", True)

    assert await rig.client().confirm("t", "retry", comment="Try the archive.")

    view = await rig.at_rest()
    assert (view.output, view.partial) == ("Found.", False)
    assert "Try the archive." in world.prompts[3]["messages"][-1]["content"]


async def test_a_failed_model_can_hand_over_too(rig, world):
    world.model = lambda body: web.Response(status=401, text="expired key")
    await rig.start(agent={"on_stop": "handoff"})
    assert "expired key" in (await rig.submit()).requests[0].text
    world.script(says("Back."))
    assert await rig.client().confirm("t", "retry")
    assert (await rig.at_rest()).output == "Back."


async def test_reads_run_four_at_a_time_and_a_write_waits_for_them(rig, world):
    release = world.hold("find")
    world.script(both(*(calls("find", n=n) for n in range(6)), calls("save")), says("Done."))
    await rig.start(rig.tool("find", "read") | rig.tool("save"))
    await rig.client("app").submit("agent", "Go.", task_id="t")
    await until(lambda: len(world.requests) == 4)
    assert len(await rig.events("call_started")) == 4
    release.set()
    assert (await rig.at_rest()).output == "Done."
    assert world.called == [*["find"] * 6, "save"]


async def test_ask_user_waits_for_the_submitters_answer(rig, world):
    world.script(calls("ask_user", question="Which printer?"), says("Thanks."))
    await rig.start(agent={"tools": ["ask_user"]})
    (request,) = (await rig.submit()).requests
    assert (request.kind, request.text) == ("question", "Which printer?")
    assert await rig.client("app").answer("t", "PRN-001")
    assert (await rig.at_rest()).output == "Thanks."
    assert world.prompts[1]["messages"][-1]["content"] == "PRN-001"


async def test_the_model_is_told_when_nobody_answers(rig, world):
    world.script(calls("ask_user", question="Which printer?"), says("I cannot help."))
    await rig.start(agent={"tools": ["ask_user"], "ask_expires_in": "50ms"})
    await rig.submit()
    assert (await rig.reaches("succeeded")).output == "I cannot help."
    assert "nobody answered" in world.prompts[1]["messages"][-1]["content"]


async def test_a_python_agent_cleans_results_and_gives_a_typed_answer(rig, world):
    module = """
        import handrail, pydantic

        class Verdict(pydantic.BaseModel):
            online: bool

        @handrail.tool(level="read", clean=lambda result: f"It is {result['st']}.")
        def status() -> dict:
            return {"st": "up", "noise": 1}

        typed = handrail.Agent("typed", tools=[status], output=Verdict)
    """
    world.script(calls("status"), says(json.dumps({"online": True})))
    await rig.start(python=module)
    assert (await rig.submit(agent="typed")).output == {"online": True}
    assert world.prompts[1]["messages"][-1]["content"] == "It is up."
