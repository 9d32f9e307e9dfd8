"""Runs an example of each bypass rule, with every other rule switched off."""

import re
from pathlib import Path
from typing import Annotated, NamedTuple

import pytest
from pydantic import Field

from core.test_bypass import (
    AUTHORIZE,
    CFO,
    CONFIG,
    LOOP,
    PAY_PAYOUT,
    authorize,
    convert,
    pay,
    screen,
    sign,
    wire,
    workflow,
)
from core.test_judge import Refund
from handrail import Agent, Approval, Ask, Next, Tool, ToolError, tool
from handrail.core.approvals import bypass_rules
from handrail.testing import answer, approve, calls, modify, override, reject, run

RULE_LISTS = ("RULES_IN_APPROVAL_STEP", "RULES_IN_OTHER_STEPS")
RULE_NAMES = {rule.__name__ for name in RULE_LISTS for rule in getattr(bypass_rules, name)}
PAY = ("pay", pay)
WIRE = ("wire", wire)
AUTHORIZE_IN_LOOP = ("authorize", authorize, LOOP | {"approval": CFO})
APPROVE = approve(by="cfo")


class Example(NamedTuple):
    """Describes a claim for 500 cents whose last write bypasses the CFO's approval."""

    steps: list
    people: list
    tools: dict | None = None  # The stubs of the tools that do not simply return None.
    model: tuple = ()


@tool(approval=CFO)
def authorize_small(cents: Annotated[int, Field(le=1000)]) -> None:
    pass


def release(cents: int) -> None:
    pass


@tool(undo=release)
def reserve(cents: int) -> None:
    pass


def ask(into):
    return "ask", Ask("Well?"), {"into": into}


def choose(choice, *to):
    return "choose", lambda s: Next(choice(s)), {"to": list(to)}


def intern_sets(step, during=None, **fields):
    return modify(fields, step=step, by="intern", during=during)


EXAMPLES = {
    "covered_field_changed": Example([AUTHORIZE, PAY], [intern_sets("pay", cents=9000), APPROVE]),
    "covered_field_stale": Example(
        [("convert", convert, {"into": "payout"}), AUTHORIZE, PAY_PAYOUT],
        [modify({"cents": 5}, by="cfo"), APPROVE],
        {"convert": 490},
    ),
    "changed_after_comparison": Example(
        [
            AUTHORIZE,
            ask("payout"),
            choose(lambda s: "pay" if s.payout <= s.cents else "done", "pay", "done"),
            PAY_PAYOUT,
        ],
        [APPROVE, intern_sets("pay", payout=9000), answer(400)],
    ),
    "answer_replaced_covered_field": Example(
        [AUTHORIZE, ask("cents"), PAY], [APPROVE, answer(9000)]
    ),
    "answer_became_new_amount": Example(
        [
            AUTHORIZE,
            ask("tries"),
            ("sum", lambda s: Next().set(payout=s.cents + s.tries)),
            PAY_PAYOUT,
        ],
        [APPROVE, answer(9000)],
    ),
    "rejected_answer_with_amount": Example(
        [
            ask("cents"),
            (
                "authorize",
                authorize,
                {"approval": Approval(approvers=["cfo"], on_reject="pay"), "to": "done"},
            ),
            PAY,
        ],
        [answer(9000), reject(by="cfo")],
    ),
    "typed_result_beside_covered_field": Example(
        [AUTHORIZE, ("find", convert, {"into": "account"}), WIRE],
        [override("mine", step="find", by="intern"), APPROVE],
    ),
    "operator_answer_beside_amount": Example(
        [AUTHORIZE, ask("account"), WIRE], [APPROVE, answer("mine", by="intern")]
    ),
    "routed_past_approval": Example(
        [choose(lambda s: "pay" if s.note else "authorize", "authorize", "pay"), AUTHORIZE, PAY],
        [intern_sets("choose", during="choose", note="Urgent.")],
    ),
    "answer_routed_to_other_amount": Example(
        [
            AUTHORIZE_IN_LOOP,
            ask("note"),
            choose(lambda s: s.note, "full", "pay", "authorize"),
            ("full", convert, {"into": "cents"}),
            PAY,
        ],
        [APPROVE, answer("full")],
        {"convert": 9000},
    ),
    "intervention_routed_to_amount": Example(
        [AUTHORIZE, ("check", screen, {"to": ["done", "pay"]}), PAY],
        [override(step="check", next_step="pay", by="intern"), APPROVE],
    ),
    "amount_spent_again": Example(
        [
            AUTHORIZE,
            WIRE,
            ask("small"),
            choose(lambda s: "done" if s.small else "pay", "done", "pay"),
            PAY,
        ],
        [APPROVE, answer(False)],
    ),
    "write_repeated_after_change": Example(
        [AUTHORIZE, ("reserve", reserve), ask("note")],
        [APPROVE, intern_sets("reserve", note="Again."), override(by="intern")],
        {"reserve.undo": ToolError("Too late.")},
    ),
    "agent_call_edited": Example(
        [("clerk", Agent("clerk", instructions="Pay.", tools=[sign, reserve], input="{cents}"))],
        [intern_sets("reserve", cents=9000), APPROVE],
        {"sign": None},
        model=([calls("sign", cents=500), calls("reserve", cents=500)],),
    ),
    "fallback_after_change": Example(
        [ask("note"), ("authorize", authorize_small.otherwise(pay))],
        [intern_sets("authorize", cents=9000), answer("Go on.")],
    ),
}


@pytest.fixture
def inferred_approvers(tmp_path, monkeypatch):
    (config := tmp_path / "handrail.yaml").write_text(CONFIG)

    def inferred_approvers(example, rule_names):
        """Runs the example with only these rules. Returns who was asked to approve a bypass."""
        for list_name in RULE_LISTS:
            rules = [r for r in getattr(bypass_rules, list_name) if r.__name__ in rule_names]
            monkeypatch.setattr(bypass_rules, list_name, rules)
        flow = workflow(*example.steps)
        tools = [step.does.name for step in flow.steps.values() if isinstance(step.does, Tool)]
        stubs = dict.fromkeys(tools) | (example.tools or {})
        options = {"tools": stubs, "people": example.people, "model": example.model}
        task = run(flow, {"cents": 500}, config=config, **options)
        opened = [event["request"] for event in task.events if event["type"] == "request_opened"]
        return [request["approvers"] for request in opened if request.get("approval_step")]

    return inferred_approvers


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_rule_asks_the_approvers_in_its_example(inferred_approvers, name):
    assert inferred_approvers(EXAMPLES[name], {name}) == [["cfo"]]


def test_a_fork_asks_the_approvers_before_it_repeats_its_parents_write(monkeypatch):
    monkeypatch.setattr(bypass_rules, "RULES_IN_OTHER_STEPS", [bypass_rules.write_repeated_by_fork])
    refund = Refund(tip_needs_approval=False)
    refund.approve()
    refund.run()
    assert refund.task.finished
    refund.fork(step="tip")
    assert (refund.task.request.tool, refund.task.request.approval_step) == ("tip", ("pay", "pay"))


def test_every_rule_has_an_example():
    assert {*EXAMPLES, "write_repeated_by_fork"} == RULE_NAMES


def test_the_manual_lists_every_rule():
    page = (Path(__file__).parents[2] / "docs/reference/interventions.md").read_text()
    assert set(re.findall(r"^- \*\*`(\w+)`\*\*:", page, re.MULTILINE)) == RULE_NAMES
