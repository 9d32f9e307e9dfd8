"""Shows how a change of configuration reaches a task that is already running."""

import pytest

from handrail.core.calls.machine import DecisionContext, drive
from handrail.core.fold import replay
from handrail.core.model import events as ev
from handrail.core.model.flow import Approval, AskStep, Flow, RuleStep, Tool, ToolStep, Use
from handrail.core.model.state import Call
from handrail.core.tightening import tighten
from handrail.util.json_schema import closed


def flow_of(step=None, **options):
    return Flow("flow", "step", {"step": step or RuleStep()}, {"pay": Tool("pay", **options)})


def tightened_tool(snapshot, current):
    current_flow = flow_of(**current)
    return tighten(flow_of(**snapshot), current_flow, current_flow.tools).tools["pay"]


def tightened_option(option, snapshot, current):
    return getattr(tightened_tool({option: snapshot}, {option: current}), option)


def tightened_step(snapshot, current):
    return tighten(flow_of(snapshot), flow_of(current), {}).steps["step"]


def tool_approval(snapshot, current):
    return tightened_option("approval", snapshot, current)


def step_approval(snapshot, current):
    uses = (Use("pay"),)
    return tightened_step(ToolStep(uses, snapshot), ToolStep(uses, current)).approval


@pytest.fixture(params=[tool_approval, step_approval])
def tightened_approval(request):
    return request.param


@pytest.mark.parametrize(
    ("option", "looser", "stricter"),
    [
        ("level", "read", "write"),
        ("level", "write", "critical"),
        ("on_unknown", "continue", "ask"),
        ("modifiable", None, ("note",)),
        ("idempotent", True, False),
        ("repeatable", True, False),
        ("notice", True, False),
        ("final", False, True),
        ("needs_requester", False, True),
        ("has_guard", False, True),
        ("undo_takes_result", False, True),
        ("steers", False, True),
        ("untyped", False, True),
    ],
)
def test_the_stricter_value_wins_whichever_side_has_it(option, looser, stricter):
    assert tightened_option(option, looser, stricter) == stricter
    assert tightened_option(option, stricter, looser) == stricter


@pytest.mark.parametrize("option", ["timeout", "settles_within"])
def test_timing_follows_the_current_configuration(option):
    assert tightened_option(option, 1000, 5000) == 5000
    assert tightened_option(option, 5000, 1000) == 1000


@pytest.mark.parametrize(
    ("option", "snapshot", "current"),
    [
        ("description", "Pay.", "Pay now."),
        ("parameters", {}, {"required": ["cents"]}),
        ("retries", 3, 0),
        ("cost", 1, 2),
        ("has_undo", True, False),
        ("sensitive", (), ("card",)),
    ],
)
def test_other_options_keep_the_value_in_the_snapshot(option, snapshot, current):
    assert tightened_option(option, snapshot, current) == snapshot


def test_an_argument_is_modifiable_only_if_both_sides_say_so():
    assert tightened_option("modifiable", ("cents", "note"), ("note", "payee")) == ("note",)


def test_the_blocked_words_of_both_sides_are_blocked():
    assert sorted(tightened_option("blocked_words", ("a", "b"), ("b", "c"))) == ["a", "b", "c"]


def test_pinned_arguments_stay_pinned_and_use_their_current_source():
    snapshot, current = {"user": "tenant", "order": "task_id"}, {"user": "requester"}
    assert tightened_option("pin", snapshot, current) == {"user": "requester", "order": "task_id"}


def test_changed_allow_patterns_apply_as_well_as_the_old_ones():
    allow = {"to": ("*@acme.com",), "cc": ("boss@*",)}
    tool = tightened_tool({"allow": allow}, {"allow": allow | {"to": ("*",)}})
    assert (tool.allow, tool.also_allow) == (allow, {"to": ("*",)})


def test_a_builtin_tool_ignores_a_declared_tool_of_the_same_name():
    assert tightened_tool({"builtin": True, "level": "read"}, {"level": "critical"}).level == "read"


def test_a_flow_whose_definition_and_tools_are_gone_stays_as_it_is():
    snapshot = flow_of(ToolStep((Use("pay"),), Approval()), level="critical", idempotent=True)
    assert tighten(snapshot, None, {}) == snapshot


def test_a_tool_is_tightened_even_if_the_flow_is_gone():
    assert tighten(flow_of(), None, flow_of(final=True).tools).tools["pay"].final


def test_an_added_approval_applies(tightened_approval):
    assert tightened_approval(None, Approval(required=2)) == Approval(required=2)


def test_a_removed_approval_still_applies(tightened_approval):
    assert tightened_approval(Approval(required=2), None) == Approval(required=2)


def test_the_current_approvers_replace_the_old_ones(tightened_approval):
    approval = tightened_approval(Approval(tiers=(("alice",),)), Approval(tiers=(("bob",),)))
    assert approval.approvers(0) == ("bob",)


@pytest.mark.parametrize(("snapshot", "current"), [(1, 2), (2, 1)])
def test_the_higher_number_of_approvers_is_required(tightened_approval, snapshot, current):
    assert tightened_approval(Approval(required=snapshot), Approval(required=current)).required == 2


@pytest.mark.parametrize("step", [None, "old"])
def test_a_rejection_leads_where_the_snapshot_says(tightened_approval, step):
    assert tightened_approval(Approval(on_reject=step), Approval(on_reject="new")).on_reject == step


@pytest.mark.parametrize(
    ("snapshot", "current", "expected"),
    [("low", "low", "low"), ("low", "vip", None), ("low", None, None), (None, "low", None)],
)
def test_a_waiver_needs_the_same_flag_on_both_sides(
    tightened_approval, snapshot, current, expected
):
    approval = tightened_approval(Approval(unless=snapshot), Approval(unless=current))
    assert approval.unless == expected


def test_a_question_goes_to_the_current_answerers_with_its_old_text():
    old, new = AskStep("Old?", 1000, None, ("alice",)), AskStep("New?", 5000, None, ("bob",))
    assert tightened_step(old, new) == AskStep("Old?", 1000, None, ("bob",))


def test_removing_the_answerers_does_not_open_a_question_to_everyone():
    old = AskStep("Why?", 1000, answerers=("alice",))
    assert tightened_step(old, AskStep("Why?", 1000)) == old


def test_a_step_keeps_its_tool_and_its_next_step():
    old = ToolStep((Use("pay"),), to=("done",))
    assert tightened_step(old, ToolStep((Use("refund"),), to=("other",))) == old


def test_a_step_that_has_become_another_kind_stays_as_it_is():
    old = ToolStep((Use("pay"),), Approval())
    assert tightened_step(old, RuleStep()) == old


USER = {"properties": {"user": {}}}
DRAFT_7_REFERENCE = USER | {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "$ref": "#/definitions/user",
    "definitions": {"user": USER},
}


@pytest.mark.parametrize(
    ("snapshot", "current", "is_refused"),
    [
        ({}, {"pin": {"user": "tenant"}}, True),
        ({}, {"allow": {"user": ("*",)}}, True),
        ({"parameters": closed(DRAFT_7_REFERENCE)}, {}, True),
        ({}, {}, False),
        ({"parameters": {"properties": {"userId": {}}}}, {"pin": {"user": "tenant"}}, False),
        ({"parameters": USER | {"additionalProperties": {}}}, {"pin": {"user": "tenant"}}, False),
    ],
    ids=["new pin", "new allow", "draft 7", "unrestricted", "new argument", "open on purpose"],
)
def test_a_restricted_tool_refuses_an_unlisted_argument(snapshot, current, is_refused):
    tool = tightened_tool({"parameters": USER} | snapshot, current)
    flow = Flow("flow", "step", {"step": RuleStep()}, {"pay": tool})
    accepted = ev.TaskAccepted(
        tenant="acme", task_id="t", agent="flow", run_id="r", flow="", step="step", state={}
    )
    call = Call("1.step/1", "pay", {"user": "acme", "userId": "victim"})
    (command,) = drive(DecisionContext(flow, replay([accepted]), now=0), call)
    refusal = ev.CallAbandoned(call.id, "invalid_arguments", "'userId' is not an argument")
    assert command == refusal if is_refused else isinstance(command, ev.CallStarted)
