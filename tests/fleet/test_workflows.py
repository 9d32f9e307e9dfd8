"""Tests each kind of step, the routes between steps, and how a workflow's tasks share a fleet."""

import asyncio
import json
import textwrap

import pytest
from aiohttp import web

import handrail
from support.waiting import until
from support.world import calls, says

PREAMBLE = """
from typing import Annotated, Literal
from pydantic import BaseModel, Field
from handrail import *

class Triage(BaseModel):
    priority: Literal["low", "high"]

class Job(State):
    order: str
    count: int = 0
    text: Annotated[str, Field(max_length=20)] = ""
    triage: Triage | None = None

done = End("done", output=["count", "text"])
"""
ORDER = {"order": "A1"}
BY_ORDER = {"properties": {"order": {"type": "string"}}, "required": ["order"]}


def source(steps, options=""):
    return f'{PREAMBLE}flow = Workflow("flow", Job, {options})\n{textwrap.dedent(steps)}'


@pytest.fixture
def define(rig):
    async def start(steps, options="", workers=1):
        tools = (
            rig.tool("look", "read", parameters=BY_ORDER, http={"not_found": [404]})
            | rig.tool("spare", "read")
            | rig.tool("route", "read", http={"envelope": True})
            | rig.tool("write", undo="unwrite")
            | rig.tool("sign", "critical")
        )
        await rig.start(tools, python=source(steps, options), workers=workers)

    return start


@pytest.fixture
def run(rig, define):
    async def start_and_submit(steps, **options):
        await define(steps)
        return await rig.submit(ORDER, "flow", **options)

    return start_and_submit


def fails(status):
    return lambda _: web.Response(status=status)


async def test_tools_and_rules_share_a_typed_state(rig, world, run):
    world.tools["look"] = lambda _: 3
    view = await run("""
        @tool(level="read")
        def repeat(word: str, count: int) -> Next:
            return Next().set(text=word * count)

        flow.step("look", "look", into="count")
        flow.step("rule", lambda s: Next("many" if s.count > 1 else "one", why="counted"),
                  to=["one", "many"])
        flow.step("one", End("one"))
        flow.step("many", repeat, args={"word": "order"})
        flow.step("done", done)
    """)
    assert (view.status, view.outcome) == ("succeeded", "done")
    assert view.output == {"count": 3, "text": "A1A1A1"}
    assert (world.requests[0].body, world.prompts) == (ORDER, [])
    assert [
        (e["to"], e.get("sources"), e.get("why")) for e in await rig.events("step_finished")
    ] == [
        ("rule", {"count": "tool:look"}, None),
        ("many", None, "counted"),
        ("done", {"text": "tool:repeat"}, None),
    ]


async def test_input_is_checked_at_submission(rig, define):
    await define('flow.step("done", done)')
    for given, fault in [
        ("A1", "takes an object with order"),
        ({}, "input.order: Field required"),
        ({"order": []}, "input.order"),
        ({"ordre": "A1"}, "did you mean 'order'"),
        (ORDER | {"count": 5}, "'count' is not an input field"),
    ]:
        with pytest.raises(handrail.HandrailError, match=fault) as refusal:
            await rig.submit(given, "flow")
        assert refusal.value.status == 422


async def test_reads_run_together_and_only_unfinished_ones_are_repeated(rig, world, define):
    releases = [world.hold("look", 3), world.hold("route", {"state_updates": {"text": "hi"}})]
    await define('flow.step("both", ["look", "route"], into="count"); flow.step("done", done)')
    await rig.client().submit("flow", ORDER, task_id="t")
    await until(lambda: len(world.requests) == 2)
    releases[0].set()
    await until(lambda: rig.events("call_succeeded"))
    await rig.workers[0].stop()
    releases[1].set()
    await rig.run("worker")
    assert (await rig.at_rest()).output == {"count": 3, "text": "hi"}
    assert sorted(world.called) == ["look", "route", "route"]


async def test_parallel_reads_may_not_set_one_field(world, run):
    world.tools = {"look": lambda _: 1, "spare": lambda _: 2}
    view = await run('flow.step("both", ["look", "spare"], into="count"); flow.step("done", done)')
    assert view.status == "failed" and "two parallel tools set count" in view.error.detail


@pytest.mark.parametrize(
    ("envelope", "fault"),
    [
        ({"next_step": "done", "state_updates": {"count": 2}, "why": "in stock"}, None),
        ({"next_step": "write"}, "chose 'write', which is not one of other, done"),
        ({}, "must choose one of other, done"),
        ({"next_step": "done", "state_updates": {"count": "two"}}, "count"),
        ({"next_step": "done", "state_updates": {"colour": 1}}, "colour"),
        (["done"], "cannot be read"),
    ],
)
async def test_an_http_tool_routes_within_the_declared_edges(rig, world, run, envelope, fault):
    world.tools["route"] = lambda _: envelope
    view = await run("""
        flow.step("write", "write")
        flow.step("route", "route", to=["other", "done"])
        flow.step("other", End("other"))
        flow.step("done", done)
    """)
    if fault:
        assert (view.status, world.called[-1]) == ("failed", "unwrite")
        assert fault in view.error.detail
    else:
        assert view.output["count"] == 2
        assert (await rig.events("step_finished"))[-1]["why"] == "in stock"


@pytest.mark.parametrize(("rule", "fault"), [("1 / 0", "ZeroDivision"), ("'done'", "return Next")])
async def test_a_faulty_rule_fails_its_task(run, rule, fault):
    view = await run(f'flow.step("rule", lambda s: {rule}); flow.step("done", done)')
    assert view.error.reason == "rule_failed" and fault in view.error.detail


@pytest.mark.parametrize(
    ("fallback", "outcome", "count"),
    [
        ("Next().set(count=-1)", "done", -1),
        ('End("handoff", output=["count"])', "handoff", 0),
        ('"spare"', "done", 7),
    ],
)
async def test_a_fallback_applies_after_the_steps_retries(
    rig, world, run, fallback, outcome, count
):
    world.tools["spare"] = lambda _: 7
    view = await run(f"""
        attempts = []

        @tool(level="read", retries=5)
        def flaky(ctx: Context) -> int:
            attempts.append(ctx.attempt)
            raise TryAgain("busy")

        flow.step("flaky", flaky.otherwise({fallback}), into="count", retries=1)
        flow.step("done", done)
    """)
    assert (view.outcome, view.output["count"], rig.module.attempts) == (outcome, count, [1, 2])


async def test_no_fallback_applies_to_a_write_of_unknown_outcome(run):
    view = await run("""
        @tool(timeout="100ms")
        def pay() -> None:
            raise ConnectionResetError

        flow.step("pay", pay.otherwise(End("unpaid")))
        flow.step("done", done)
    """)
    assert [request.kind for request in view.requests] == ["unknown_outcome"]


@pytest.mark.parametrize(
    ("look", "outcome"),
    [(fails(404), "missing"), (lambda _: [], "missing"), (lambda _: 0, "done"), (fails(403), None)],
)
async def test_an_empty_result_is_a_branch_and_not_an_error(world, run, look, outcome):
    world.tools["look"] = look
    view = await run("""
        flow.step("look", "look", into="count", if_empty="missing")
        flow.step("done", done)
        flow.step("missing", End("missing"))
    """)
    assert (view.outcome, world.called) == (outcome, ["look"])


@pytest.mark.parametrize(("rounds", "error"), [(3, None), (4, "visit_limit")])
async def test_a_loop_has_a_visit_limit_and_a_key_for_each_round(world, run, rounds, error):
    view = await run(f"""
        flow.step("write", "write", max_visits=3)
        flow.step("count", lambda s: Next().set(count=s.count + 1))
        flow.step("again", lambda s: Next("done" if s.count == {rounds} else "write"),
                  to=["write", "done"])
        flow.step("done", done)
    """)
    assert (view.error and view.error.reason) == error
    assert world.called == ["write"] * 3 + ["unwrite"] * (3 if error else 0)
    assert len({request.key for request in world.requests}) == len(world.requests)


async def test_a_sleep_is_visible_and_outlasts_its_worker(rig, define):
    await define('flow.step("nap", Sleep("1500ms")); flow.step("done", done)')
    await rig.client().submit("flow", ORDER, task_id="t")
    waiting_for = (await rig.reaches("waiting")).waiting_for
    await rig.workers[0].stop()
    await rig.run("worker")
    view = await rig.at_rest()
    assert (waiting_for.until - view.created_at).total_seconds() == 1.5
    assert "nap" in waiting_for.reason and view.finished_at >= waiting_for.until


async def test_the_submitter_answers_a_question_in_the_fields_type(rig, run):
    view = await run(
        'flow.step("ask", Ask("How many in {order}?"), into="count")\nflow.step("done", done)'
    )
    assert [(r.kind, r.text) for r in view.requests] == [("question", "How many in A1?")]
    assert (await rig.client("app").answer("t", "lots")).reason == "invalid"
    assert await rig.client("app").answer("t", 4)
    assert (await rig.at_rest()).output["count"] == 4


@pytest.mark.parametrize(
    ("otherwise", "outcome"), [("", None), (".otherwise(End('gone'))", "gone")]
)
async def test_an_unanswered_question_falls_back_or_fails(rig, run, otherwise, outcome):
    await run(f'flow.step("ask", Ask("?", expires_in="200ms"){otherwise}); flow.step("done", done)')
    view = await rig.reaches("succeeded", "failed")
    assert (view.outcome, view.error and view.error.reason) == (
        outcome,
        None if outcome else "unanswered",
    )


async def test_an_agent_step_sees_little_and_answers_in_the_fields_type(rig, world, run):
    world.script(
        calls("look", order="B2"), says('{"priority": "wow"}'), says('{"priority": "high"}')
    )
    view = await run("""
        clerk = Agent("clerk", tools=["look"], input="{count} complaints", pin=["order"])
        flow.step("triage", clerk, into="triage")
        flow.step("rule", lambda s: Next().set(text=s.triage.priority))
        flow.step("done", done)
    """)
    assert (view.output["text"], world.requests[0].body) == ("high", ORDER)
    first, _, last = world.prompts
    assert first["messages"][-1]["content"] == "0 complaints"
    assert first["tools"][0]["function"]["parameters"]["properties"] == {}
    assert "could not be used" in last["messages"][-1]["content"]
    assert "A1" not in json.dumps(world.prompts)


async def test_an_agent_step_that_finds_no_answer_falls_back(world, run):
    world.model = lambda _: says("many")
    view = await run("""
        clerk = Agent("clerk", input="Count.", limits=Limits(steps=2))
        flow.step("count", clerk.otherwise(Next().set(count=-1)), into="count")
        flow.step("done", done)
    """)
    assert (view.output["count"], len(world.prompts)) == (-1, 2)


async def test_context_keeps_its_source_for_tools_and_models(rig, world, run):
    steps = """
        @tool(level="read")
        def tier(ctx: Context) -> str:
            return f"{ctx.requester}: {ctx.context['crm']['tier']}"

        flow.step("tier", tier, into="text")
        flow.step("greet", Agent("greeter", input="Greet."))
        flow.step("done", done)
    """
    context = {"crm": {"tier": "gold"}, "chat": {"tier": "platinum"}}
    assert (await run(steps, context=context, requester="bob")).output["text"] == "bob: gold"
    assert 'Context from chat: {"tier":"platinum"}' in world.prompts[0]["messages"][-1]["content"]
    (accepted,) = await rig.events("task_accepted")
    assert {fact["source"]: fact["data"] for fact in accepted["context"]} == context


async def test_a_rewind_restores_the_state_of_that_step(rig, world, define):
    steps = """
        flow.step("count", lambda s: Next().set(count=s.count + 1))
        flow.step("sign", "sign")
        flow.step("done", done)
    """
    await define(steps, 'modifiable=["text"]')
    await rig.submit(ORDER, "flow")
    assert await rig.client().modify("t", {"text": "again"}, target_step="count")
    await rig.at_rest()
    assert await rig.client().approve("t")
    assert (await rig.at_rest()).output == {"count": 1, "text": "again"}


SIGNED = 'flow.step("sign", "sign"); flow.step("done", done)'


async def test_tasks_with_one_serial_key_run_one_at_a_time_in_order(rig, define):
    await define(SIGNED, 'one_at_a_time="{order}"', workers=2)
    client = rig.client()
    for task_id in "abcd":
        await rig.client("app").submit("flow", ORDER, task_id=task_id)
    assert (await rig.submit({"order": "B2"}, "flow", "other")).requests
    assert await client.abort("b")
    for turn, behind in [("a", "cd"), ("c", "d"), ("d", "")]:
        await rig.at_rest(turn)
        for task_id in behind:
            assert await rig.events("call_planned", task_id=task_id) == []
        assert await (client.abort(turn) if turn == "c" else client.approve(turn))
    assert [(await rig.at_rest(t)).outcome for t in "abcd"] == ["done", None, None, "done"]


async def test_an_intervention_does_not_let_a_task_jump_its_serial_queue(rig, define):
    await define(SIGNED, 'one_at_a_time="{order}", modifiable=["text"]')
    await rig.submit(ORDER, "flow", "first")
    await rig.client().submit("flow", ORDER, task_id="t")
    assert await rig.client().modify("t", {"text": "urgent"})
    await rig.submit({"order": "B2"}, "flow", "other")
    assert await rig.events("call_planned") == []
    assert await rig.client().approve("first")
    assert (await rig.at_rest()).requests


@pytest.mark.parametrize(("options", "tasks"), [('merge_within="1m"', 1), ("", 3)])
async def test_three_clicks_are_one_task_if_the_workflow_says_so(
    rig, world, define, options, tasks
):
    await define('flow.step("write", "write"); flow.step("done", done)', options)
    views = await asyncio.gather(*(rig.submit(ORDER, "flow", click) for click in "abc"))
    assert len({view.task_id for view in views}) == len(world.requests) == tasks
    assert (await rig.submit({"order": "B2"}, "flow", "d")).task_id == "d"


async def test_a_task_keeps_its_version_and_waits_for_a_worker_that_has_it(rig):
    def version(number):
        steps = f'flow.step("rule", lambda s: Next().set(count={number})); flow.step("done", done)'
        return source(steps, f"version={number}") + f"\nv{number} = flow\n"

    await rig.start(python=version(1), workers=0)
    await rig.client().submit("flow", ORDER, task_id="t")
    await rig.intake.stop()
    rig.configure(python=version(2))
    for service in ("intake", "worker"):
        await rig.run(service)
    assert (await rig.submit(ORDER, "flow", "new")).output["count"] == 2
    assert "flow version 1" in (await rig.reaches("waiting")).waiting_for.reason

    rig.configure(python=version(1) + version(2))
    await rig.run("worker")
    assert (await rig.at_rest()).output["count"] == 1
