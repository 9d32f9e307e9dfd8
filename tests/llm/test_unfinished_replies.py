"""Tests that a reply which the server did not finish is neither an answer nor a call."""

import pytest
from aiohttp import web

from handrail.core.model import events as ev
from support.agent_runner import object_schema
from support.model_servers import Vllm, in_order, streamed
from support.world import calls, says

HALF, KEY = says("Your refund of 1"), "sk-0123456789abcdef"
BAD_FINISH_REASONS = [
    *("insufficient_system_resource", "aborted", "network_error", "error", "never_heard_of"),
    *("sensitive", "content_filter", "SAFETY", "model_context_window_exceeded", "length"),
]


def unwatched_or_watched(test):
    return pytest.mark.parametrize("on_text", [None, len], ids=["whole", "streamed"])(test)


def ending_in(reason, message):
    return lambda body: (
        streamed(message, finish=reason)
        if body.get("stream")
        else message | {"finish_reason": reason}
    )


@unwatched_or_watched
@pytest.mark.parametrize("message", [HALF, calls("pay", cents=10)], ids=["answer", "call"])
@pytest.mark.parametrize("reason", BAD_FINISH_REASONS)
async def test_a_bad_reason_fails_the_task_by_name(runner, world, reason, message, on_text):
    world.model = ending_in(reason, message)
    runner.configure(runner.tool("pay"), agent={"retries": 1})
    ending = await runner.run(on_text=on_text)
    assert (repr(reason) in ending.error.detail, world.requests) == (True, [])


@unwatched_or_watched
@pytest.mark.parametrize("reason", ["stop", "STOP", "eos", "eos_token", "end_turn", None, ""])
async def test_a_good_reason_or_none_in_a_whole_reply_is_accepted(runner, world, reason, on_text):
    world.model = ending_in(reason, says("Paid."))
    runner.configure()
    assert (await runner.run(on_text=on_text)).output == "Paid."
    assert len(world.prompts) == (2 if on_text and not reason else 1)


def through_a_gateway(message, native):
    said = {"message": message, "finish_reason": "stop", "native_finish_reason": native}
    return web.json_response({"choices": [said]})


@pytest.mark.parametrize("message", [HALF, calls("pay", cents=10)], ids=["answer", "call"])
@pytest.mark.parametrize("native", ["error", "abort", "insufficient_system_resource", "OTHER"])
async def test_the_vendors_bad_reason_overrules_a_gateways_stop(runner, world, native, message):
    world.model = lambda body: through_a_gateway(message, native)
    runner.configure(runner.tool("pay"), agent={"retries": 1})
    ending = await runner.run()
    assert (repr(native) in ending.error.detail, world.requests) == (True, [])


@pytest.mark.parametrize("native", ["STOP", "end_turn", "completed", "COMPLETE", "eos", "", None])
async def test_the_vendors_good_reason_is_accepted(runner, world, native):
    world.model = lambda body: through_a_gateway(says("Paid."), native)
    runner.configure()
    assert (await runner.run()).output == "Paid."


def choice(**fields):
    return {"choices": [{"delta": {}, **fields}]}


@pytest.mark.parametrize(
    ("ending", "named"),
    [
        ({"finish": None, "done": False}, "ended before it was finished"),
        ({"finish": None, "done": False, "events": [choice(message=HALF)]}, "ended before"),
        ({"events": [choice(finish_reason="network_error")]}, "network_error"),
        (
            {"events": [choice(finish_reason="stop", native_finish_reason="MAX_TOKENS")]},
            "MAX_TOKENS",
        ),
        ({"events": [choice(error={"message": "upstream died"})]}, "upstream died"),
        ({"events": [{"object": "error", "message": "no GPU", "usage": None}]}, "no GPU"),
        ({"events": [{"error": {"message": f"{'x' * 470} {KEY}"}}]}, "x ***"),
        ({"events": [choice(delta={"refusal": "I cannot help."})]}, "I cannot help."),
    ],
)
async def test_a_stream_that_fails_is_no_answer(runner, world, ending, named):
    world.model = lambda body: streamed(HALF, **ending)
    runner.configure(agent={"retries": 1}, model={"api_key": KEY})
    assert named in (await runner.run(on_text=len)).error.detail


@pytest.mark.parametrize(
    ("message", "named"),
    [
        (HALF | {"refusal": "I cannot help."}, "I cannot help."),
        ({"content": [{"type": "refusal", "refusal": "Not that."}]}, "Not that."),
        (says("I will pay it.") | {"finish_reason": "tool_calls"}, "found no tool call"),
    ],
)
async def test_a_refusal_or_a_lost_call_is_no_answer(runner, world, message, named):
    world.model = lambda body: message
    runner.configure(runner.tool("pay"))
    assert named in (await runner.run()).error.detail


async def test_a_call_that_used_every_token_does_not_run(runner, world):
    closed_by_server = {"message": calls("pay", cents=10), "finish_reason": "tool_calls"}
    reply = {"choices": [closed_by_server], "usage": {"completion_tokens": 64}}
    world.model = in_order(web.json_response(reply), calls("pay", cents=1000), says("Paid."))
    runner.configure(runner.tool("pay"), model={"max_tokens": 64})
    await runner.run()
    assert [request.body for request in world.requests] == [{"cents": 1000}]


@pytest.mark.parametrize("reason", ["length", "sensitive"])
async def test_an_unfinished_intent_is_not_used(runner, world, reason):
    intent = says('{"final_answer": {"cents": 10}}') | {"finish_reason": reason}
    world.model = in_order(intent, says("Done."))
    runner.configure(agent={"intent": {"output": object_schema(cents="integer")}})
    await runner.run()
    assert [found.intent for found in runner.events(ev.IntentFound)] == [None]


@pytest.mark.parametrize(
    ("reason", "kept"), [("stop", True), ("length", False), ("aborted", False)]
)
async def test_only_a_finished_summary_is_used(runner, world, reason, kept):
    server = await runner.serve(Vllm(context=1200))
    server.script(*(calls("find", page=n) for n in range(25)), "Found.")
    world.tools["find"] = lambda request: "word " * 100
    world.model = ending_in(reason, HALF)
    models = {
        "default": {"kind": "openai", "url": server.url, "name": "m"},
        "small": {"kind": "openai", "url": world.url},
    }
    agent = {"summarize_with": "small", "limits": {"steps": 30}}
    runner.configure(runner.tool("find", "read"), agent=agent, models=models)
    assert (await runner.run()).output == "Found."
    assert world.prompts
    assert any(condensed.summary for condensed in runner.events(ev.Condensed)) == kept
