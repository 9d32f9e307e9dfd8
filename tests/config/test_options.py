"""Checks that each tool option has a rule, and reaches the stored format by its name."""

from dataclasses import fields
from typing import Annotated

import pytest

from handrail.config.strictness import loosened
from handrail.core.model import flow
from handrail.core.model.option_rules import HARMLESS, rules_of
from handrail.sdk import Approval, Http, Tool

HTTP = Http("http://127.0.0.1:1/")


def test_an_option_without_a_rule_is_an_error():
    class Newer:
        known: Annotated[int, HARMLESS]
        forgotten: int

    with pytest.raises(TypeError, match=r"Newer\.forgotten has no OptionRule"):
        rules_of(Newer, required=["known", "forgotten"])


def test_each_stored_field_is_an_option_or_is_known_to_be_computed():
    set_by_compile = {"has_undo", "has_guard", "has_reconcile", "undo_takes_result"}
    set_by_compile |= {"steers", "untyped"}
    set_elsewhere = {"builtin", "added", "also_allow"}
    options = {option.name for option in fields(Tool)}
    assert set(flow.Tool.__struct_fields__) - options == set_by_compile | set_elsewhere


def test_options_are_converted_to_their_stored_types():
    parameters = {"properties": {"to": {}}, "required": ["to"]}
    tool = Tool(
        HTTP, parameters=parameters, timeout="2s", deadline=60, allow={"to": ["*@acme.com"]}
    ).compile()
    assert (tool.timeout, tool.deadline, tool.settles_within) == (2000, 60_000, None)
    assert tool.allow == {"to": ("*@acme.com",)}
    assert tool.parameters["required"] == ["to"]


@pytest.mark.parametrize(("level", "expected"), [("read", []), ("write", ["http", "timeout"])])
def test_the_endpoint_and_the_timeout_affect_only_the_safety_of_writes(level, expected):
    after = Tool(Http("http://127.0.0.1:1/other"), level=level, timeout="1s")
    assert list(loosened(Tool(HTTP, level=level), after)) == expected


def test_removing_an_escalation_is_reported_and_does_not_raise():
    before = Tool(HTTP, approval=Approval(on_expiry="escalate", escalate_to=["boss"]))
    assert list(loosened(before, Tool(HTTP, approval=Approval()))) == ["approval"]


EMAIL = {"properties": {"email": {"type": "string"}}}


@pytest.mark.parametrize(
    "restriction", [{"pin": {"user": "requester"}}, {"allow": {"user": ["*"]}}]
)
@pytest.mark.parametrize(
    "rest",
    [
        {"anyOf": [EMAIL | {"required": ["email"]}, {"required": ["phone"]}]},
        {"oneOf": [EMAIL], "items": {"properties": {"userId": {}}}},
        {"allOf": [EMAIL]},
        {"if": {"required": ["user"]}, "then": EMAIL},
        {"dependentSchemas": {"user": EMAIL}},
        {"$ref": "#/$defs/contact", "$defs": {"contact": EMAIL}},
    ],
    ids=lambda rest: next(iter(rest)),
)
def test_a_restricted_tool_takes_only_what_some_part_of_its_schema_lists(restriction, rest):
    parameters = {"type": "object", "properties": {"user": {"type": "string"}}} | rest
    schema = Tool(name="mail", http=HTTP, parameters=parameters, **restriction).compile().schema
    assert schema.problem({"user": "u1", "email": "a@b.example"}) is None
    assert schema.problem({"user": "u1", "email": 7})
    assert "userId" in schema.problem({"user": "u1", "email": "a@b.example", "userId": "u2"})


def test_an_argument_that_a_branch_only_requires_counts_as_listed():
    parameters = {"properties": {"user": {}}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}
    tool = Tool(name="mail", http=HTTP, parameters=parameters, pin={"user": "requester"})
    assert tool.compile().schema.problem({"user": "u1", "b": 1}) is None
