"""Tests the parts of the console that need no server."""

import re
from importlib.resources import files
from itertools import combinations
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from handrail.api.admin import Cause
from handrail.api.messages import Refusal
from handrail.api.responses import STATUSES
from handrail.core import requests
from handrail.core.approvals.policy import Need
from handrail.core.fold import apply, replay
from handrail.core.model import events as ev
from handrail.core.model.flow import Agent, AgentStep, Approval, Flow, OnExpiry, RuleStep, Tool
from handrail.intervention.console import graph
from handrail.intervention.console.editor import Editor
from handrail.intervention.console.i18n import CHINESE, Translator, as_json, legible
from handrail.util.json import parse

CARD = "4111111111111111"
NODE = {"type": "object", "properties": {"n": {"type": "integer"}, "next": {"$ref": "#/$defs/N"}}}
SCHEMA = {
    "properties": {
        "chain": {"$ref": "#/$defs/N"},
        "urgent": {"type": "boolean"},
        "memo": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "payees": {"type": "array", "items": {"type": "object", "properties": {"name": {}}}},
    },
    "$defs": {"N": NODE},
}
PAYEES = [{"name": "a", "card": CARD}, {"name": "b", "card": "5500000000000004"}]


def begun(step, *events):
    accepted = ev.TaskAccepted(
        tenant="acme",
        task_id="t",
        agent="f",
        run_id="run",
        flow="hash",
        step=step,
        state={},
        sensitive=("card",),
    )
    return replay([accepted, *events])


def changes(arguments, form, **settings):
    tool, step = (
        Tool("pay", parameters=SCHEMA, **settings),
        AgentStep(Agent(name="a", model="m", instructions="", tools=("pay",))),
    )
    flow = Flow("f", "a", {"a": step}, {"pay": tool})
    task = begun("a", ev.ModelReplied(turn="1.a/1", calls=(ev.ModelCall("pay", arguments),)))
    task = apply(task, requests.for_approval(flow, task, *task.calls.values(), Need(Approval()), 0))
    editor = Editor(flow, task)
    assert CARD not in repr(editor.fields)
    return editor.changes(form, Translator("en"))


@pytest.mark.parametrize(
    ("arguments", "form", "changed"),
    [
        ({"payees": PAYEES, "memo": None}, {'["payees",0,"card"]': "", '["memo"]': ""}, {}),
        ({"memo": None}, {'["memo"]': "007"}, {"memo": "007"}),
        ({"memo": 7}, {'["memo"]': '"7"'}, {"memo": "7"}),
        ({"odd": 1}, {'["odd"]': "true"}, {"odd": True}),
        ({}, {'["urgent"]': "false"}, {"urgent": False}),
        ({}, {'["chain","next","n"]': "2"}, {"chain": {"next": {"n": 2}}}),
        ({}, {'["payees",0,"name"]': '"a"'}, {"payees": [{"name": "a"}]}),
        ({"card": {"no": CARD}}, {'["card"]': '{"no": "1"}'}, {"card": {"no": "1"}}),
        (
            {"payees": PAYEES},
            {'remove["payees",0]': "on", '["payees",1,"name"]': "c"},
            {"payees": [PAYEES[1] | {"name": "c"}]},
        ),
    ],
)
def test_a_form_changes_what_was_typed_and_nothing_else(arguments, form, changed):
    assert changes(arguments, form) == changed


def test_a_mask_is_never_taken_for_a_value_nor_a_fixed_argument_changed():
    with pytest.raises(Refusal, match="memo has a masked part"):
        changes({"card": CARD, "memo": f"to {CARD}"}, {'["memo"]': "for ****1111"})
    form = {'["memo"]': "x", '["urgent"]': "true"}
    assert changes({}, form, modifiable=("memo",)) == {"memo": "x"}


@given(st.text())
def test_json_is_shown_exactly_and_hides_no_character(text):
    shown = as_json({text: [text]})
    assert (parse(shown), legible(shown)) == ({text: [text]}, shown)


@settings(deadline=None)
@given(st.lists(st.lists(st.sampled_from("abcdef"), unique=True), min_size=6, max_size=6))
def test_any_graph_is_drawn_whole_with_no_step_over_another(targets):
    steps = {name: RuleStep(to=tuple(to)) for name, to in zip("abcdef", targets, strict=True)}
    moves = [ev.StepFinished("a", to) for to in targets[0][:1]]
    drawing = graph.draw(Flow("f", "a", steps, {}), begun("a", *moves))
    assert len(drawing.arrows) == sum(map(len, targets))
    assert sum(is_taken for _, is_taken in drawing.arrows) == len(moves)
    assert all(box.width / 2 < box.x < drawing.width - box.width / 2 for box in drawing.boxes)
    for a, b in combinations(drawing.boxes, 2):
        assert a.y != b.y or abs(a.x - b.x) > (a.width + b.width) / 2


def test_every_phrase_has_a_chinese_translation_with_the_same_placeholders():
    package = files("handrail.intervention.console")
    sources = [*package.iterdir(), *package.joinpath("templates").iterdir()]
    sources.append(files("handrail.api").joinpath("describe.py"))
    text = "".join(f.read_text() for f in sources if f.name.endswith((".py", ".html")))
    phrases = set(re.findall(r'\b(?:_|translator)\(\s*"([^"]+)"', text))
    words = {*STATUSES, *get_args(Cause), *get_args(ev.Decision), *get_args(OnExpiry)}
    assert (phrases | words) - CHINESE.keys() == set()
    assert {phrase for phrase in CHINESE if " " in phrase} - phrases == set()
    for english, chinese in CHINESE.items():
        assert set(re.findall("{.*?}", english)) == set(re.findall("{.*?}", chinese))
