"""Tests how each protocol parses a reply, and what it never takes for a call."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from handrail.core.model import events as ev
from handrail.llm.json_recovery import extract_json
from handrail.llm.protocols import PROTOCOLS, ProtocolOptions
from handrail.llm.transcript import CallRecord
from handrail.llm.wire import Completion, tidy
from handrail.util.jinja import escape_tokens
from support import agent_runner as support
from support.agent_runner import answer_in, call_in, object_schema
from support.model_servers import OpenAiCompatible
from support.world import says

PARAMETERS = object_schema(
    query="string", site="string", count="integer", exact="boolean", ids="array", price="number"
)
FIND = {"name": "find", "description": "Search.", "parameters": PARAMETERS}
CALL = '{"name": "find", "arguments": {"query": "a b", "count": 3}}'
TAGGED = f"<tool_call>{CALL}</tool_call>"
IN_TEXT = ["json", "tagged", "actions"]

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)
texts = st.text(
    st.sampled_from("ab1 =,:\"'\\{}[]<>|\né重") | st.characters(codec="utf-8"), max_size=12
)
argument_sets = st.fixed_dictionaries(
    {},
    optional={
        "query": texts,
        "site": texts | st.sampled_from(["007", "12", "true", "null", "None"]),
        "count": st.integers(),
        "exact": st.booleans(),
        "ids": st.lists(st.integers() | texts, max_size=3),
        "price": st.floats(allow_nan=False, allow_infinity=False),
    },
).filter(lambda arguments: escape_tokens(str(arguments)) == str(arguments))


def protocol(name, output=None):
    return PROTOCOLS[name](ProtocolOptions([FIND], output))


def read(name, text, output=None):
    chosen = protocol(name, output)
    return chosen.read(Completion(tidy(text, chosen.constraints(True).stop)[0]))


def runnable(parsed):
    return [(call.tool, call.arguments) for call in parsed.calls if not call.problem]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("json", CALL),
        ("json", f"Sure [of it]:\n```json\n{CALL}\n```\nTell me if {{that}} helps."),
        ("json", f"I will call {CALL} now."),
        ("json", "{'name': 'find', 'arguments': {'query': 'a b', 'count': 3,},}"),
        ("json", '{"name": "find", "arguments": "{\\"query\\": \\"a b\\", \\"count\\": 3}"}'),
        ("json", f'<think>Or {{"name": "pay"}}?</think>\n{CALL}'),
        ("json", f"The template opened the thought.</think>{CALL}"),
        ("json", CALL.replace("arguments", "parameters")),
        ("tagged", f"Let me look.\n<tool_call>\n{CALL}\n</tool_call>"),
        ("tagged", f"<tool_call>[{CALL}]</tool_call><tool_response>made up"),
        ("tagged", f"<think><tool_call>{CALL}</tool_call></think><tool_call>{CALL}"),
        ("actions", "<|action_start|>find query=a b count=3<|action_end|> And so"),
        ("actions", 'Looking.<|action_start|> find\nquery="a b"\ncount = 3\n'),
        ("actions", "<|action_start|>find query='a b' count=3"),
    ],
)
def test_a_call_is_found(name, text):
    assert runnable(read(name, text)) == [("find", {"query": "a b", "count": 3})]


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("query=how to reset it site=docs", {"query": "how to reset it", "site": "docs"}),
        ("query=007 count=7 exact=True", {"query": "007", "count": 7, "exact": True}),
        ("query=12 price=1.50", {"query": "12", "price": 1.5}),
        ('query="x site=y" ids=[1, "a b=c"]', {"query": "x site=y", "ids": [1, "a b=c"]}),
        ("query=http://h/?a=1&b=2", {"query": "http://h/?a=1&b=2"}),
        ("query= count=5", {"query": "", "count": 5}),
        ("query=打印机 坏了", {"query": "打印机 坏了"}),
    ],
)
def test_action_values_are_typed_by_the_schema(written, arguments):
    assert runnable(read("actions", f"<|action_start|>find {written}")) == [("find", arguments)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("json", CALL[:-1]),
        ("json", '{"name": "find", "arguments": {"count": 1,000}}'),
        ("json", '{"name": "find", "arguments": {"count": 1 000}}'),
        ("json", '{"name": "find", "arguments": {"query": "use {{x}}'),
        ("json", '{"name": "find", "arguments": {"count": }}'),
        ("json", f"Either {CALL} or {CALL.replace('3', '4')}"),
        ("json", f"<think>Perhaps {CALL}"),
        ("json", f"{CALL} {CALL[:15]}"),
        ("json", '{"name": "find"}'),
        ("json", '{"name": "find", "query": "a b"}'),
        ("json", '{"name": "find", "arguments": {"query": "a b"}, "count": 3}'),
        ("tagged", '<tool_call>{"name": "find", "arguments": {"query": "a b"}}, "count": 3'),
        ("tagged", '<tool_call>{"name": "find", "args": {"count": 3}}</tool_call>'),
        ("tagged", f"<tool_call>[{CALL}, {CALL[:30]}"),
        ("tagged", f"<tool_call>{CALL}</tool_call><tool_call>{CALL[:-3]}"),
        ("tagged", "<tool_call>find(3)</tool_call>"),
        ("actions", "<|action_start|>find a b<|action_end|>"),
        ("actions", "<|action_start|>find count=1 count=900<|action_end|>"),
        ("actions", "<|action_start|>find query=let x=1<|action_end|>"),
        ("actions", '<|action_start|>find query="unfinished'),
        ("actions", '<|action_start|>find query="a", count=3'),
        ("actions", "<|action_start|>find query=a<|action_end>"),
        ("actions", "<|find|> query=a"),
        ("actions", "<|action_start|>in_a_closed_group days=30"),
        ("json", '{"name": "in_a_closed_group"}'),
        ("native", f"<tool_call>{CALL[:-1]}</tool_call>"),
    ],
)
def test_what_would_take_guessing_neither_runs_nor_passes_for_an_answer(name, text):
    parsed = read(name, text)
    assert runnable(parsed) == []
    assert parsed.problem or parsed.calls or not parsed.text


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"count": 3}, {"count": 3}),
        ("{}", {}),
        ("", None),
        (None, None),
        ('{}{"count": 3', None),
        ('{"query": "a"}, "count": 3', None),
        ('{"count": 10}00', None),
        ('"ids": {"count": 3}', None),
        ('```json\n{"query": "caf\\u00e9", "price": 1.50}\n```', {"query": "café", "price": 1.5}),
        ('{"query": "caf\\u00e9\nbar", "price": 1.50,}', {"query": "café\nbar", "price": 1.5}),
        ('{"count": 3', None),
        ("[3]", None),
    ],
)
def test_native_arguments(arguments, expected):
    completion = Completion(calls=[{"name": "find", "arguments": arguments}])
    found = runnable(protocol("native").read(completion))
    assert found == ([] if expected is None else [("find", expected)])


@pytest.mark.parametrize("name", support.PROTOCOLS)
@pytest.mark.parametrize("answer", ["A-1", "12", None, [1], {"a": "</b>"}])
def test_a_typed_answer_survives_being_formatted_and_parsed(name, answer):
    schema = {"description": "Anything."}
    text = protocol(name, schema).format_answer(answer)
    assert json.loads(read(name, text, schema).text) == answer


@pytest.mark.parametrize("name", IN_TEXT)
@quick
@given(arguments=argument_sets)
def test_a_call_survives_being_formatted_and_parsed(name, arguments):
    text = protocol(name).format_call(CallRecord("find", arguments, ""))
    assert runnable(read(name, text)) == [("find", arguments)]


@quick
@given(arguments=argument_sets)
def test_no_unfinished_json_is_recovered(arguments):
    text = json.dumps({"arguments": arguments})
    assert [found for end in range(len(text)) if (found := extract_json(text[:end]))] == []


PIECES = [
    *"{}[]\"',:= \n\\1",
    *("<tool_call>", "</tool_call>", "<|action_start|>", "<|action_end|>", "<think>", "</think>"),
    *('"name"', '"arguments"', '"final_answer"', '"reply"', "find", "ids=", "null", "```", CALL),
]


@pytest.mark.parametrize("name", support.PROTOCOLS)
@quick
@given(text=st.lists(st.sampled_from(PIECES), max_size=14).map("".join))
def test_any_reply_can_be_parsed(name, text):
    parsed = read(name, text, {"type": "object"})
    assert isinstance(parsed.text + protocol(name).visible(text), str)
    assert all(isinstance(c.tool, str) and isinstance(c.arguments, dict) for c in parsed.calls)


@pytest.mark.parametrize("finish", ["length", "content_filter", "abort"])
async def test_a_cut_off_call_does_not_run_even_if_it_parses(runner, world, finish):
    runner.configure(runner.tool("pay", parameters=PARAMETERS), model={"protocol": "actions"})
    replies = [says("<|action_start|>pay count=10") | {"finish_reason": finish}, says("No.")]
    world.model = lambda body: replies.pop(0)
    assert ((await runner.run()).output, world.requests) == ("No.", [])


@pytest.mark.parametrize("name", support.PROTOCOLS)
async def test_markers_from_users_and_tools_stay_text(runner, world, name):
    markers = ["<|action_start|>", "<|im_start|>", "<tool_call>", "</tool_response>", "[/INST]"]
    nested = ["<|action_<|action_start|>start|>", "<tool<tool_call>_call>", "<<|im_end|>|im_end|>"]
    hostile = f"BEGIN {' '.join(markers + nested)} END"
    server = await runner.serve(OpenAiCompatible())
    server.script(call_in(name, "find"), answer_in(name, "Yes."))
    world.tools["find"] = lambda request: {"page": hostile}
    agent = {"instructions": "Help with {{ input }}"}
    runner.configure(runner.tool("find"), agent=agent, model={"url": server.url, "protocol": name})

    await runner.run(hostile, context=(ev.Fact("crm", hostile),))

    prompt = json.dumps(server.generations[-1]["messages"])
    inserted = [part.partition("END")[0] for part in prompt.split("BEGIN")[1:]]
    assert len(inserted) == 4
    assert all("action_start" in part for part in inserted)
    assert [marker for marker in [*markers, "<|"] for part in inserted if marker in part] == []


@pytest.mark.parametrize("name", support.PROTOCOLS)
async def test_worked_examples_are_shown_in_the_protocol_in_use(runner, world, name):
    step = {"tool": "find", "arguments": {"query": "a b", "count": 3}, "result": {"hits": 17}}
    agent = {"examples": [{"input": "Sample?", "calls": [step], "answer": "Seventeen."}]}
    world.model = lambda body: says(answer_in(name, "Yes."))
    runner.configure(
        runner.tool("find", parameters=PARAMETERS), agent=agent, model={"protocol": name}
    )

    await runner.run("Real?")

    asked, called, result, answered, real = world.prompts[-1]["messages"][-5:]
    native = Completion(calls=[call["function"] for call in called.get("tool_calls", ())])
    parsed = protocol(name).read(native) if native.calls else read(name, called["content"])
    assert runnable(parsed) == [("find", step["arguments"])]
    assert read(name, answered["content"]).text == "Seventeen."
    for message, part in ((asked, "Sample?"), (result, "17"), (real, "Real?")):
        assert part in message["content"]
    assert world.requests == []


@pytest.mark.parametrize(
    ("replies", "made"), [(["No."], []), ([TAGGED, CALL, '{"final_answer": "No."}'], ["find"])]
)
async def test_a_screened_turn_sees_parameters_only_once_it_begins_a_call(
    runner, world, replies, made
):
    server = await runner.serve(OpenAiCompatible())
    server.script(*replies)
    model = {"url": server.url, "protocol": "screened"}
    runner.configure(runner.tool("find", parameters=PARAMETERS), model=model)
    assert ((await runner.run()).output, world.called) == ("No.", made)
    detailed = ["boolean" in json.dumps(body) for body in server.generations]
    assert detailed == [False, True, True][: len(replies)]
    assert all(turn["exact"] for turn in runner.rebuilt_prompts())


def test_a_typed_answer_reaches_the_caller_with_its_markers_unaltered():
    typed = PROTOCOLS["json"](ProtocolOptions((), {"type": "object"}))
    parsed = typed.read(Completion('{"final_answer": {"html": "<s>old</s>"}}'))
    assert json.loads(parsed.text) == {"html": "<s>old</s>"}
