"""Tests what an agent is told when it makes a mistake, and when a limit stops it."""

import itertools
import json

import pytest
from aiohttp import web
from msgspec.structs import replace

from handrail.config import ConfigError
from handrail.core.drivers import limits
from handrail.core.fold import replay
from handrail.core.model import events as ev
from support.agent_runner import object_schema
from support.model_servers import OpenAiCompatible
from support.world import both, calls, says

ORDER = object_schema(id="integer") | {"required": ["id"]}


def last_message(world):
    return world.prompts[-1]["messages"][-1]["content"]


def until_stopped(make_reply):
    numbers = itertools.count()
    return lambda body: make_reply(next(numbers)) if "tools" in body else says("So far, this.")


@pytest.mark.parametrize(
    ("reply", "told"),
    [
        (calls("fnid", id=1), ["no tool 'fnid'", "the tools are: find", "try again"]),
        (calls("<|im_end|> x"), ["no tool", "try again"]),
        (calls("find", id="one"), ["id: 'one' is not of type 'integer'", "not run", "try again"]),
        (calls("find", id=404), ["no such order", "will not help"]),
        (says(""), ["it was empty", "Reply again"]),
    ],
)
async def test_a_mistake_goes_back_with_whether_to_try_again(runner, world, reply, told):
    world.tools["find"] = lambda request: web.Response(status=404, text="no such order")
    world.script(reply, says("Sorry."))
    runner.configure(runner.tool("find", "read", parameters=ORDER))
    assert (await runner.run()).output == "Sorry."
    assert [part for part in told if part not in last_message(world)] == []
    assert "<|" not in json.dumps(world.prompts)


STOPS = [
    ({"steps": 4}, lambda n: calls("find", id=n), "step_limit", 3),
    ({"calls": 3}, lambda n: both(calls("find", id=n), calls("find", id=-n - 1)), "call_limit", 3),
    ({"errors": 3}, lambda n: calls("find", id=str(n)), "error_limit", 0),
    ({}, lambda n: calls("find", id=1), "no_progress", 3),
    ({}, lambda n: calls("find", id=n % 3), "no_progress", 5),
    ({}, lambda n: says(" "), "no_progress", 0),
]


@pytest.mark.parametrize(("limit", "reply", "reason", "made"), STOPS)
@pytest.mark.parametrize("on_stop", ["partial", "fail"])
async def test_a_limit_stops_the_agent_and_is_named(
    runner, world, limit, reply, reason, made, on_stop
):
    world.model = until_stopped(reply)
    agent = {"limits": limit, "on_stop": on_stop}
    runner.configure(runner.tool("find", "read", parameters=ORDER), agent=agent)

    ending, partial = await runner.run(), on_stop == "partial"

    expected = ("succeeded", "So far, this.") if partial else ("failed", None)
    assert (ending.status, ending.output, ending.error.reason) == (*expected, reason)
    assert len(world.requests) == made + (reason == "step_limit" and not partial)
    assert ("You must stop now" in last_message(world)) == partial


async def test_the_token_limit_leaves_room_for_the_partial_answer(runner):
    server, numbers = await runner.serve(OpenAiCompatible()), itertools.count()
    server.model = lambda body: calls("find", id=next(numbers)) if "tools" in body else "So far."
    agent = {"limits": {"tokens": 3000, "steps": 50}}
    runner.configure(runner.tool("find", "read"), agent=agent, model={"url": server.url})
    ending = await runner.run()
    spent = sum(e.prompt_tokens + e.completion_tokens for e in runner.events(ev.ModelReplied))
    assert (ending.output, ending.error.reason) == ("So far.", "token_limit")
    assert 2000 < spent <= 3000


@pytest.mark.parametrize(("took", "reason"), [(3999, None), (4000, "time_limit")])
def test_working_time_counts_parallel_reads_once_and_waiting_not_at_all(runner, took, reason):
    runner.configure(runner.tool("find", "read"), agent={"limits": {"deadline": "10s"}})
    accepted = ev.TaskAccepted(
        tenant="acme", task_id="t", agent="agent", run_id="run", flow="flow", step="agent", state={}
    )
    reply = ev.ModelReplied(turn="1.agent/1", calls=(ev.ModelCall("find", {}),) * 2)
    task = replay(
        [
            accepted,
            replace(reply, took=took),
            *(ev.CallStarted(f"1.agent/1/{n}", "find", 1, at=900_000) for n in (1, 2)),
            *(ev.CallSucceeded(f"1.agent/1/{n}", 1, at=900_000 + 3000 * n) for n in (1, 2)),
        ]
    )
    problem = limits.reached(runner.flow, task, runner.flow.steps["agent"].agent, keep_a_turn=False)
    assert (problem and problem.reason) == reason


async def test_a_stopped_agent_that_goes_on_calling_fails_and_the_call_is_not_made(runner, world):
    world.model = lambda body: calls("pay", n=len(world.prompts))
    runner.configure(runner.tool("pay"), agent={"limits": {"steps": 3}})
    ending = await runner.run()
    assert (ending.status, ending.error.reason, len(world.requests)) == ("failed", "step_limit", 2)


async def test_a_repeat_gets_a_reminder_and_may_recover(runner, world):
    world.script(calls("find"), calls("find"), calls("find", id=2), says("Found."))
    runner.configure(runner.tool("find", "read"))
    assert await runner.run() == ev.Ending("succeeded", "Found.")
    reminded = ["nothing new" in prompt["messages"][-1]["content"] for prompt in world.prompts]
    assert reminded == [False, False, True, False]


async def test_polling_that_makes_progress_is_no_loop(runner, world):
    world.tools["status"] = lambda request: {"percent": 10 * len(world.requests)}
    world.script(*[calls("status")] * 8, says("Finished."))
    runner.configure(runner.tool("status", "read"))
    assert await runner.run() == ev.Ending("succeeded", "Finished.")
    assert runner.events(ev.RepeatNoticed) == []


async def test_a_typed_answer_is_validated_and_asked_for_again(runner, world):
    world.script(says("It is 7."), says('{"id": "7"}'), says('Here:\n```json\n{"id": 7}\n```'))
    runner.configure(agent={"output": ORDER})
    assert (await runner.run()).output == {"id": 7}
    assert "must be JSON" in world.prompts[1]["messages"][-1]["content"]
    assert "not of type 'integer'" in last_message(world)


@pytest.mark.parametrize(("count", "routed"), [(15, False), (16, True)])
async def test_many_tools_are_offered_a_group_at_a_time(runner, world, count, routed):
    tools = runner.tool("search", "read")
    for n in range(count - 1):
        tools |= runner.tool(f"t{n}", "read", group="billing" if n < 2 else "shipping")
    world.script(*[calls("open_tools", group="billing")] * routed, calls("t1"), says("Done."))
    runner.configure(tools)
    assert ((await runner.run()).output, world.called) == ("Done.", ["t1"])
    offered = [{tool["function"]["name"] for tool in p["tools"]} for p in world.prompts[:2]]
    always = {"search", "open_tools"}
    assert offered == ([always, always | {"t0", "t1"}] if routed else [set(tools)] * 2)


@pytest.mark.parametrize(
    ("said", "intent"),
    [
        ('{"final_answer": {"id": 7}}', {"id": 7}),
        ('{"final_answer": {"id": "x"}}', None),
        ('{"name": "track"}', None),
        ("Hello!", None),
    ],
)
async def test_an_intent_is_found_first_and_a_poor_one_is_left_out(runner, world, said, intent):
    small = await runner.serve(OpenAiCompatible())
    small.script(said)
    urls = {"default": world.url, "small": small.url}
    models = {name: {"kind": "openai", "url": url} for name, url in urls.items()}
    runner.configure(agent={"intent": {"output": ORDER, "model": "small"}}, models=models)
    assert (await runner.run("Where is 7?")).output == "Done."
    assert [found.intent for found in runner.events(ev.IntentFound)] == [intent]
    assert ('{"id":7}' in last_message(world)) == bool(intent)


async def test_instructions_are_a_template(runner, world):
    text = "{{ tenant }}/{{ requester }}: {{ input.topic }}, {{ context.crm.tier }}. {{ summary }}"
    runner.configure(agent={"instructions": text})
    crm = ev.Fact("crm", {"tier": "gold"})
    await runner.run({"topic": "{{ 7 * 7 }}"}, requester="bob", context=(crm,))
    system = world.prompts[0]["messages"][0]["content"]
    assert system == 'acme/bob: {{ 7 * 7 }}, gold. input: {"topic":"{{ 7 * 7 }}"}'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{{ input.__class__.__name__ }}", "unsafe"),
        ("{{ state.clear() }}", "unsafe"),
        ("{{ context.crm }}", "crm"),
    ],
)
async def test_a_template_that_fails_or_leaves_its_sandbox_fails_the_task(
    runner, world, text, cause
):
    runner.configure(agent={"instructions": text})
    assert (cause in (await runner.run()).error.detail, world.prompts) == (True, [])


@pytest.mark.parametrize(("text", "cause"), [("{{ inptu }}", "inptu"), ("{% if %}", "Jinja2")])
def test_a_faulty_template_is_a_configuration_error(runner, text, cause):
    with pytest.raises(ConfigError, match=cause):
        runner.configure(agent={"instructions": text})
