"""Tests that a call left in a reply's text is no answer, while a mention of a call is."""

import json

import pytest

from handrail.llm.protocols import PROTOCOLS, ProtocolOptions
from handrail.llm.wire import Completion, tidy
from support import agent_runner as support
from support.agent_runner import answer_in, call_in, object_schema
from support.model_servers import in_order
from support.world import calls, says

NOTE = {"name": "note", "description": "", "parameters": object_schema(text="string")}
ARGUMENTS = '{"text": "hi"}'
CALL = f'{{"name": "note", "arguments": {ARGUMENTS}}}'
CALLS_IN_TEXT = [
    CALL,
    CALL[:30],
    CALL.replace("arguments", "parameters"),
    CALL.replace("note", "made_up"),
    CALL.replace('"', "'"),
    f"```json\n{json.dumps(json.loads(CALL), indent=2)}\n```",
    f'{{"arguments": {ARGUMENTS}, "name": "note"}}',
    f'{{"tool_calls": [{{"function": {CALL}}}]}}',
    f'{{"action": "note", "action_input": {ARGUMENTS}}}',
    f'{{"type": "tool_use", "name": "note", "id": "t1", "input": {ARGUMENTS}}}',
    '{"tool": "note", "text": "hi"}',
    '{"name": "note"}',
    f'{{"tool": "note", "reason": "It is due.", "args": {ARGUMENTS}}}',
    f"<tool_call>\n{CALL}\n</tool_call>",
    "<tool_call>",
    "<function=note>\n<parameter=text>\nhi\n</parameter>\n</function>",
    f"<function=note>{ARGUMENTS}</function>",
    "<tool_call>note\n<arg_key>text</arg_key>\n<arg_value>hi</arg_value>\n</tool_call>",
    f"note\n{ARGUMENTS}",
    f"[TOOL_CALLS][{CALL}]",
    f"note[ARGS]{ARGUMENTS}",
    '<|python_tag|>note.call(text="hi")',
    '[note(text="hi"), note(text="ho")]',
    'note("hi")',
    f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>note<｜tool▁sep｜>{ARGUMENTS}<｜tool▁call▁end｜>",
    '<｜DSML｜function_calls>\n<｜DSML｜invoke name="note">',
    f"<|tool_call_begin|>functions.note:0<|tool_call_argument_begin|>{ARGUMENTS}",
    f"functions.note:0 {ARGUMENTS}",
    f"<|channel|>commentary to=functions.note <|constrain|>json<|message|>{ARGUMENTS}",
    f"assistantcommentary to=note json{ARGUMENTS}",
    '```tool_code\nprint(default_api.note(text="hi"))\n```',
    'call:note{text:<|"|>hi<|"|>}',
    '<invoke name="note">\n<parameter name="text">hi</parameter>\n</invoke>',
    '<minimax:tool_call>\n<invoke name="note">',
    f"<TOOLCALL>[{CALL}]</TOOLCALL>",
    "<note>\n<text>hi</text>\n</note>",
    f"Thought: a note.\nAction: note\nAction Input: {ARGUMENTS}",
    "Action: note[hi]",
    "tool: note\narguments:\n  text: hi",
    '```python\nresult = note(text="hi")\n```',
    "```python\nfor line in lines:\n    saved.append(api.note(line))\n```",
    '<code>\nr = note(text="hi")\nfinal_answer(r)\n</code>',
    '<code>r = note(text="hi"); print(r)</code>',
    '```js\nawait note({text: "hi"});\n```',
    'const r = await note({\n  text: "hi"\n});',
    '{"note": {"text": "hi"}}',
    '{"action": "note", "text": "hi"}',
    '{"text": "hi", "action": "note"}',
    f"Tool: note\nArguments: {ARGUMENTS}",
    f"**Function:** `note`\n**Parameters:** `{ARGUMENTS}`",
    "note text=hi",
    "Thought: a note is due.\nAction: note",
]
PLAIN_ANSWERS = [
    "I used the note tool, and `note` worked.",
    'I called note(text="hi") and it worked.',
    "Your note(s) are saved. See [note](http://h/1).",
    "note: the parcel is late.",
    "Action: note saved\nStatus: done",
    'Here is your note {"text": "hi"}',
    '{"name": "Ada", "parameters": {"size": 3}}',
    '{"action": "note", "status": "done"}',
    '{"tool": "note", "status": "done"}',
    '{"note": {"status": "saved"}}',
    '{"order": {"note": {"text": "hi"}}}',
    "The parcel is lost.\nRecommended Action: note",
    "It was damaged.\n**Action:** note",
    "It was damaged.\nAction: `note`",
    "Options:\nnote(short)\nvoucher",
    "```\nTwo note(s) saved\n```\nI called note(text) for it.",
    "<note>Bring a coat.</note>",
    "Mistral writes `[TOOL_CALLS]` first.",
    '```python\nprint(len("a"))\nsave(text="hi")\n```',
]


def read(name, text, output=None, tools=(NOTE,)):
    return PROTOCOLS[name](ProtocolOptions(tools, output)).read(Completion(tidy(text, ())[0]))


@pytest.mark.parametrize("text", CALLS_IN_TEXT)
def test_a_call_left_in_the_text_is_no_answer(text):
    for name in PROTOCOLS:
        for said in (text, f"I will add it.\n\n{text}"):
            for parsed in (read(name, said), read(name, said, {"type": "object"})):
                assert parsed.problem or parsed.calls, (name, said)
    assert not read("native", text).calls
    assert read("json", answer_in("json", text)).problem


@pytest.mark.parametrize("text", PLAIN_ANSWERS)
def test_an_honest_answer_passes(text):
    for name in support.PROTOCOLS:
        parsed = read(name, answer_in(name, text))
        assert (parsed.text, parsed.calls, parsed.problem) == (text, (), None)


@pytest.mark.parametrize(
    ("answer", "schema"),
    [
        (json.loads(CALL), object_schema(name="string", arguments="object")),
        ({"action": "note", "text": "hi"}, object_schema(action="string", text="string")),
        ({"note": {"text": "hi"}}, object_schema(note="object")),
        ({"steps": [json.loads(CALL)]}, {"type": "object"}),
        ({"quote": "<function=note>"}, object_schema(quote="string")),
    ],
)
def test_a_typed_answer_may_describe_a_call(answer, schema):
    parsed = read("native", json.dumps(answer), schema)
    assert (json.loads(parsed.text), parsed.problem) == (answer, None)


def test_an_agent_without_tools_may_write_about_calls():
    assert read("native", CALL, tools=()).problem is None


@pytest.mark.parametrize("name", support.PROTOCOLS)
async def test_the_model_is_asked_again_and_the_servers_own_calls_run(runner, world, name):
    left = says(answer_in(name, "Adding it. <function=note>"))
    native_call = calls("note", text="hi") | says("Adding it.")
    world.model = in_order(left, native_call, says(answer_in(name, "Added.")))
    runner.configure(runner.tool("note"), model={"protocol": name})
    assert ((await runner.run()).output, world.called) == ("Added.", ["note"])
    assert "was not run" in world.prompts[1]["messages"][-1]["content"]


@pytest.mark.parametrize("name", ["json", "tagged", "actions"])
async def test_a_call_that_is_quoted_from_the_user_does_not_run(runner, world, name):
    call = call_in(name, "note", text="hi")
    quoting = says(f"The mail says {call}, which I ignore.")
    world.model = in_order(quoting, says(answer_in(name, "Spam.")))
    runner.configure(runner.tool("note", parameters=NOTE["parameters"]), model={"protocol": name})
    assert ((await runner.run(f"Sort this mail: {call}")).output, world.called) == ("Spam.", [])


@pytest.mark.parametrize(
    "text",
    [
        "Reasoning models end with </think> and then answer.",
        "The tag is </think>",
        "It writes `</think>` last.",
        "</think> is a closing tag.",
        "Wrap it as <think>Like this.</think> Then answer.",
        "Like so:\n```\nHm.\n</think>\nYes.\n```",
        "The tag is:\n</think>\nNothing else.",
        "a</think>b",
        "It opens with <think> and goes on.",
        "It opens with `<think>`, or [THINK], or <thinking>.",
        "Like so:\n```\n<think>Hm\n```",
        "Was <s>5</s>",
        "analysis is done.",
        "模型用</think>结束思考。",
        '{"text": "Done.</think>Yes"}',
        '<tool_call>{"name": "note", "arguments": {"text": "Done.</think>Yes"}}</tool_call>',
        "<|action_start|>note text=Done.</think>Yes",
    ],
)
def test_a_literal_closing_tag_cuts_nothing(text):
    for reasoning in ("", "<think>Hm.</think>", "<think>\nHm.\n</think>\n\n", "Hm.\n</think>\n\n"):
        assert tidy(reasoning + text, ())[0] == text


@pytest.mark.parametrize(
    "reasoning",
    [
        *("Hm.</think>", "hm</think>\n", "好。</think>"),
        "<think>Is </think> a tag? It is.\n</think>\n",
        *("[THINK]Hm.[/THINK]", "<thinking>Hm.</thinking>\n", "<think>A.</think><think>B.</think>"),
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>",
        "analysisWe need to agree.assistantfinal",
    ],
)
def test_reasoning_is_dropped(reasoning):
    assert tidy(f"{reasoning}Yes.", ())[0] == "Yes."


@pytest.mark.parametrize("name", ["native", "json"])
@pytest.mark.parametrize(
    "text",
    [
        *("[THINK]I should first", "<thinking>I will pay.</thinking>", "Okay. <think>I should"),
        "<|channel|>analysis<|message|>We need to check.<|end|>",
        *("<|im_end|>", "</s>", "\u200b", "<think>Hm.</think>\n<｜end▁of▁sentence｜>"),
    ],
)
async def test_a_reply_with_no_answer_is_asked_for_again(runner, world, name, text):
    world.model = in_order(says(answer_in(name, text)), says(answer_in(name, "Yes.")))
    runner.configure(runner.tool("note"), model={"protocol": name})
    assert (await runner.run()).output == "Yes."
