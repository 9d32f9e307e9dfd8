"""Tests what a model is shown of its earlier turns and their results."""

import json
import re
from itertools import pairwise

import pytest
from msgspec.structs import replace

from handrail.core.model import events as ev
from handrail.llm import prompt
from handrail.llm.transcript import CallRecord, PastTurn
from handrail.util.json import encode
from support.agent_runner import PROTOCOLS, answer_in, call_in, object_schema
from support.model_servers import OpenAiCompatible, Vllm, refusal
from support.world import calls, says

CUT = '[Cut: the whole has {} characters. If you need more, call read_result with result "1.1"'


@pytest.mark.parametrize(
    ("settings", "result", "shown"),
    [
        ({}, "x" * 2000, "x" * 2000),
        ({}, "x" * 2001, f"{'x' * 2000}\n{CUT.format(2001)} and offset 2000.]"),
        ({"max_chars": 3}, "重置路由器", f"重置路\n{CUT.format(5)} and offset 3.]"),
        ({}, [*range(7)], f'[0,1,2,3,4,"… 2 more of 7"]\n{CUT.format(15)} and offset 0.]'),
        (
            {"max_items": 1},
            {"a": [1, 2]},
            f'{{"a":[1,"… 1 more of 2"]}}\n{CUT.format(11)} and offset 0.]',
        ),
        ({}, [], "Nothing was found."),
        ({}, 0, "0"),
        ({"clean": "{{ arguments.id }} is {{ result.st }}."}, {"st": "sent"}, "7 is sent."),
        ({"clean": "{% if result.ok %}Yes.{% endif %}"}, {"ok": 0}, "Nothing was found."),
        ({"clean": "{{ result.missing }}"}, {"st": 1}, '{"st":1}'),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_a_result_is_cleaned_and_cut_but_journalled_whole(
    runner, world, settings, result, shown
):
    world.tools["find"] = lambda request: result
    world.script(calls("find", id=7), says("Done."))
    runner.configure(runner.tool("find", "read", **settings))
    await runner.run()
    assert world.prompts[1]["messages"][-1]["content"] == shown
    assert [event.result for event in runner.events(ev.CallSucceeded)] == [result]


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_the_model_can_page_through_a_cut_result(runner, world, protocol):
    whole, server = (
        "".join(f"§{n}" for n in range(1500)),
        await runner.serve(OpenAiCompatible(99_000)),
    )
    world.tools["find"] = lambda request: whole

    def model(body):
        if len(server.generations) == 1:
            return call_in(protocol, "find")
        if more := re.search(r"offset (\d+)", body["messages"][-1]["content"]):
            return call_in(protocol, "read_result", result="1.1", offset=int(more[1]))
        return answer_in(protocol, "Read.")

    server.model = model
    runner.configure(runner.tool("find", "read"), model={"url": server.url, "protocol": protocol})
    assert (await runner.run()).output == "Read."
    last = [body["messages"][-1]["content"] for body in server.generations[1:]]
    pages = [re.search(r"([§\d]+)\n\[(Cut|Go on|That is)", text)[1] for text in last]
    assert ("".join(pages), len(world.requests)) == (whole, 1)


async def test_paging_a_result_that_does_not_exist_is_an_error_for_the_model(runner, world):
    world.script(calls("read_result", result="0.1", offset=0), says("Oh."))
    runner.configure(runner.tool("find", "read"))
    assert (await runner.run()).output == "Oh."
    assert "there is no result 0.1" in world.prompts[1]["messages"][-1]["content"]


@pytest.fixture
def long_task(runner, world):
    """Takes a note, pays, and then reads far more than the context holds."""

    async def run(protocol="native", context=3000, steps=40, summariser=None):
        server = await runner.serve(Vllm(context))
        world.tools["find"] = lambda request: f"page{request.body['n']} " + "word " * 150
        server.script(
            call_in(protocol, "take_note", note="The code is 4711."),
            call_in(protocol, "pay", n=1234),
            *(call_in(protocol, "find", n=n) for n in range(steps)),
            answer_in(protocol, "Finished."),
        )
        numbered = {"parameters": object_schema(n="integer")}
        agent = {"tools": ["find", "pay", "take_note"], "limits": {"steps": 99}}
        agent |= {"instructions": "Be exact.", "reminder": "Never pay twice."}
        models = {"default": {"kind": "openai", "url": server.url, "name": "m"}}
        models["default"]["protocol"] = protocol
        if summariser:
            agent["summarize_with"] = "small"
            models["small"] = {"kind": "openai", "url": summariser.url}
        tools = runner.tool("find", "read", **numbered) | runner.tool("pay", **numbered)
        runner.configure(tools, agent=agent, models=models)
        assert ((await runner.run("Find the goal.")).output, server.refusals) == ("Finished.", [])
        return [body["messages"] for body in server.generations]

    return run


async def test_older_turns_shrink_in_tiers_and_what_matters_stays(long_task):
    prompts = await long_task()
    last = json.dumps(prompts[-1])
    for essential in ("Be exact.", "Find the goal.", "The code is 4711.", "1234"):
        assert essential in last
    assert all("Never pay twice." in prompt[-1]["content"] for prompt in prompts)
    shown = [re.search(rf"page{n} (word )*", last) for n in range(40)]
    sizes = [page[0].count("word") if page else 0 for page in shown]
    assert (sizes[0], sizes[-2:]) == (0, [150, 150])
    assert any(0 < size < 150 for size in sizes)


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_a_prompt_grows_only_at_its_end_and_is_rebuilt_exactly(runner, long_task, protocol):
    prompts = await long_task(protocol, context=8000, steps=80)
    rewritten = sum(later[: len(earlier)] != earlier for earlier, later in pairwise(prompts))
    assert 0 < rewritten == len({event.turn for event in runner.events(ev.Condensed)}) <= 10
    texts = [json.dumps(prompt)[:-1] for prompt in prompts]
    reused = sum(len(earlier) for earlier, later in pairwise(texts) if later.startswith(earlier))
    assert reused > 0.8 * sum(map(len, texts))
    rebuilt = runner.rebuilt_prompts()
    assert [(turn["messages"], turn["exact"]) for turn in rebuilt] == [(p, True) for p in prompts]


def test_the_encoding_by_which_turns_are_measured_is_fixed():
    # Other field names would change each turn's estimated size, and so which turns are condensed.
    assert encode(PastTurn("", [CallRecord("find", {}, "")])) == (
        b'{"text":"","outcomes":[{"tool":"find","arguments":{},"result":"","cut":false}],'
        b'"complaint":null}'
    )


async def test_a_model_summarises_dropped_turns_into_the_journal(runner, long_task):
    small = await runner.serve(OpenAiCompatible())
    small.model = lambda body: f"Summary {len(small.generations)}."
    prompts = await long_task(summariser=small)
    asked = [body["messages"][-1]["content"] for body in small.generations]
    assert (sum("1234" in text for text in asked), "Summary 1." in asked[1]) == (1, True)
    assert (
        latest := runner.events(ev.Condensed)[-1].summary
    ) == f"Summary {len(small.generations)}."
    assert latest in json.dumps(prompts[-1])
    assert all(turn["exact"] for turn in runner.rebuilt_prompts())


async def test_a_task_goes_on_when_its_summariser_is_down(runner, long_task):
    small = await runner.serve(OpenAiCompatible())
    small.model = lambda body: refusal(500, "down")
    assert "no longer shown" in json.dumps((await long_task(summariser=small))[-1])


async def test_each_tightened_flow_of_one_hash_shows_its_own_parameters(runner, world):
    runner.configure(
        runner.tool("pay", parameters=object_schema(cents="integer", account="string"))
    )
    loose = runner.flow
    pinned = replace(loose.tools["pay"], pin={"account": "requester"})
    for runner.flow in (loose, replace(loose, tools=loose.tools | {"pay": pinned}), loose):
        await runner.ask_once()
    shown = ["account" in json.dumps(body["tools"]) for body in world.prompts]
    assert shown == [True, False, True]


async def test_the_prompts_of_old_flows_are_not_cached_for_ever(runner):
    runner.configure(runner.tool("pay"))
    await runner.run()
    original, max_size = runner.flow, prompt._build_prefix.cache_info().maxsize
    for _ in range(max_size + 10):
        runner.flow = replace(original)
        runner.rebuilt_prompts()
    assert prompt._build_prefix.cache_info().currsize == max_size
