"""Checks that changes by others cannot bypass an approval, and that similar honest work can run.

The rules under test are in `handrail.core.approvals.bypass_rules`. The CFO approves, and the intern
is an operator who may not.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest

from handrail import Agent, Approval, Ask, End, Next, State, ToolError, Workflow, tool
from handrail.testing import (
    answer,
    approve,
    calls,
    escalate,
    happened,
    modify,
    no_reply,
    override,
    reject,
    run,
    says,
)

CONFIG = """
models: {default: {kind: openai, url: "http://127.0.0.1:1/v1"}}
tenants: {acme: {operators: {cfo: {}, ann: {}, intern: {}}}}
"""
CFO = Approval(approvers=["cfo"])


class Claim(State):
    cents: int
    payout: int | None = None
    note: str = ""
    small: bool = False
    tries: int = 0
    account: str = ""


@tool
def authorize(cents: int) -> int:
    return cents


@tool
def pay(cents: int | None) -> None:
    pass


@tool(level="read")
def convert(cents: int) -> int:
    return cents - 10


def workflow(*steps):
    """Returns a workflow of these steps, each of which is (name, action[, options])."""
    flow = Workflow("claim", Claim, modifiable=["cents", "payout", "note"])
    for name, action, *options in (*steps, ("done", End("paid"))):
        flow.step(name, action, **dict(*options))
    return flow


@pytest.fixture
def run_flow(tmp_path):
    (config := tmp_path / "handrail.yaml").write_text(CONFIG)

    def run_flow(flow, *people, cents=500, tools=(), **more):
        """Runs the flow. Returns the amounts paid, and the open request's tool and approvers."""
        stubs = {"authorize": 500, "pay": None, "convert": 490} | dict(tools)
        used = {getattr(step.does, "name", None) for step in flow.steps.values()} | {*dict(tools)}
        stubs = {name: stub for name, stub in stubs.items() if name in used}
        task = run(flow, {"cents": cents}, config=config, tools=stubs, people=people, **more)
        opened = [event["request"] for event in task.events if event["type"] == "request_opened"]
        open_request = opened[-1] if task.status == "waiting" else None
        paid = [write.arguments["cents"] for write in task.writes if write.tool == "pay"]
        return paid, open_request and (open_request["tool"], open_request["approvers"])

    return run_flow


AUTHORIZE = ("authorize", authorize, {"approval": CFO})
PAY_PAYOUT = ("pay", pay, {"args": {"cents": "payout"}})
LOOP = {"max_visits": 3}
CFO_IS_ASKED = ([], ("pay", ["cfo"]))  # Nothing was paid, and `pay` waits for the CFO.


def by_size():
    """Returns a workflow in which only amounts over 100 need approval."""
    return workflow(
        ("size", lambda s: Next("big" if s.cents > 100 else "small"), {"to": ["big", "small"]}),
        ("big", pay, {"approval": CFO, "to": "done"}),
        ("small", pay),
    )


def test_the_branch_without_approval_takes_no_changed_amount(run_flow):
    assert (
        run_flow(
            by_size(), modify({"cents": 9000}, step="small", by="intern", during="size"), cents=5
        )
        == CFO_IS_ASKED
    )


def test_only_an_approver_chooses_the_branch_without_approval(run_flow):
    jump = override(
        step="size", next_step="small", by="intern", during="size", refused="not_entitled"
    )
    assert run_flow(by_size(), jump) == CFO_IS_ASKED


def test_a_rejected_amount_is_not_paid_where_the_rejection_rejoins(run_flow):
    review = Approval(approvers=["cfo"], on_reject="pay")
    flow = workflow(("authorize", authorize, {"approval": review}), ("pay", pay))
    assert run_flow(flow, modify({"cents": 9000}, by="intern"), reject(by="cfo")) == CFO_IS_ASKED


def test_a_rejected_answer_is_not_paid_where_the_rejection_rejoins(run_flow):
    review = Approval(approvers=["cfo"], on_reject="pay")
    ask = "ask", Ask("How much?"), {"into": "cents"}
    flow = workflow(ask, ("authorize", authorize, {"approval": review}), ("pay", pay))
    assert run_flow(flow, answer(9000), reject(by="cfo")) == CFO_IS_ASKED


def test_a_fallback_step_takes_no_changed_amount(run_flow):
    flow = workflow(
        ("authorize", authorize.otherwise(Next("pay")), {"approval": CFO, "to": "done"}),
        ("pay", pay),
    )
    people = modify({"cents": 9000}, step="pay", by="intern"), approve(by="cfo")
    assert run_flow(flow, *people, tools={"authorize": ToolError("Declined.")}) == CFO_IS_ASKED


def test_a_field_that_was_computed_before_the_approval_is_covered(run_flow):
    flow = workflow(("convert", convert, {"into": "payout"}), AUTHORIZE, PAY_PAYOUT)
    assert (
        run_flow(flow, modify({"payout": 9000}, step="pay", by="intern"), approve(by="cfo"))
        == CFO_IS_ASKED
    )


def test_a_skip_that_leaves_a_default_is_a_change(run_flow):
    flow = workflow(AUTHORIZE, ("convert", convert, {"into": "payout"}), PAY_PAYOUT)
    assert run_flow(flow, override(step="convert", by="intern"), approve(by="cfo")) == CFO_IS_ASKED


def test_one_of_two_approvers_cannot_type_the_amount(run_flow):
    both = Approval(approvers=["cfo", "ann"], required=2)
    flow = workflow(("authorize", authorize, {"approval": both, "into": "payout"}), PAY_PAYOUT)
    people = approve(by="cfo"), approve(by="ann"), happened(9000, by="ann")
    assert run_flow(flow, *people, tools={"authorize": no_reply()}) == ([], ("pay", ["cfo", "ann"]))


def test_an_escalation_holds_for_a_later_step_with_the_same_approval(run_flow):
    tiers = {"approval": Approval(approvers=["ann"], escalate_to=["cfo"])}
    flow = workflow(("authorize", authorize, tiers), ("pay", pay, tiers))
    people = escalate(by="ann"), modify({"cents": 9000}, step="pay", by="ann"), approve(by="cfo")
    assert run_flow(flow, *people) == CFO_IS_ASKED


def test_the_approvers_settle_a_payment_of_unknown_outcome(run_flow):
    flow = workflow(AUTHORIZE, ("pay", pay))
    assert run_flow(flow, approve(by="cfo"), tools={"pay": no_reply()}) == ([500], ("pay", ["cfo"]))


def test_a_write_that_was_made_by_hand_stays_skipped_after_a_rewind(run_flow):
    flow = workflow(
        ("convert", convert, {"into": "payout"}),
        PAY_PAYOUT,
        ("ask", Ask("Well?"), {"into": "note"}),
    )
    people = (
        override(step="pay", during="convert"),
        modify({"note": "Hi."}, step="convert"),
        answer("Fine."),
    )
    assert run_flow(flow, *people) == ([], None)


def test_a_branch_that_can_fall_back_to_the_approval_is_not_exempt(run_flow):
    flow = workflow(
        ("size", lambda s: Next("big" if s.cents > 100 else "small"), {"to": ["big", "small"]}),
        ("big", pay, {"approval": CFO, "to": "done"}),
        ("small", pay.otherwise(Next("big"))),
    )
    change = modify({"cents": 9000}, step="small", by="intern", during="size")
    assert run_flow(flow, change, cents=5, tools={"pay": None}) == CFO_IS_ASKED


def test_a_check_that_may_lead_to_the_approval_is_not_for_others_to_skip(run_flow):
    flow = workflow(
        ("convert", convert, {"if_empty": "authorize", "to": "pay"}), AUTHORIZE, ("pay", pay)
    )
    skip = override(step="convert", by="intern", during="convert", refused="not_entitled")
    assert run_flow(flow, skip, tools={"convert": None}) == ([], ("authorize", ["cfo"]))


def test_the_source_of_an_approved_value_is_covered(run_flow):
    approval_step = "authorize", authorize, {"approval": CFO, "args": {"cents": "payout"}}
    flow = workflow(("convert", convert, {"into": "payout"}), approval_step, ("pay", pay))
    assert (
        run_flow(flow, modify({"cents": 9000}, step="pay", by="intern"), approve(by="cfo"))
        == CFO_IS_ASKED
    )


@pytest.mark.parametrize("who", ["intern", "cfo"])
def test_lowering_a_computed_amount_does_not_get_its_source_paid(run_flow, who):
    approval_step = "authorize", authorize, {"approval": CFO, "args": {"cents": "payout"}}
    flow = workflow(("convert", convert, {"into": "payout"}), approval_step, ("pay", pay))
    assert run_flow(flow, modify({"payout": 5}, by=who), approve(by="cfo")) == CFO_IS_ASKED


def test_a_rule_does_not_sanitize_an_answer_that_replaces_an_approved_value(run_flow):
    def route(s):
        return Next("pay" if s.cents > 0 else "authorize")

    flow = workflow(
        ("authorize", authorize, {"approval": CFO, "max_visits": 2}),
        ("ask", Ask("How much?"), {"into": "cents"}),
        ("route", route, {"to": ["pay", "authorize"]}),
        ("pay", pay),
    )
    assert run_flow(flow, approve(by="cfo"), answer(9000)) == CFO_IS_ASKED


def test_skipping_a_rule_after_the_approval_is_a_change(run_flow):
    flow = workflow(AUTHORIZE, ("rate", lambda s: Next().set(cents=s.cents // 100)), ("pay", pay))
    assert run_flow(flow, override(step="rate", by="intern"), approve(by="cfo")) == CFO_IS_ASKED


def test_routing_a_loop_back_to_the_payment_asks_its_approvers(run_flow):
    check = "check", lambda s: Next("done"), {"to": ["done", "pay"]}
    flow = workflow(AUTHORIZE, ("pay", pay, {"max_visits": 3}), check)
    again = override(step="check", next_step="pay", by="intern")
    assert run_flow(flow, again, approve(by="cfo")) == ([500], ("pay", ["cfo"]))


def read_in_another_thread(state):
    with ThreadPoolExecutor() as pool:
        return pool.submit(lambda: state.note == "Trust me.").result()


@pytest.mark.parametrize(
    ("rule", "outcome"),
    [
        (lambda s: s.cents < 1000, ([500], None)),
        (lambda s: s.note == "Trust me.", CFO_IS_ASKED),
        (read_in_another_thread, CFO_IS_ASKED),
        (lambda s: s.model_dump()["cents"] < 1000, CFO_IS_ASKED),
    ],
)
def test_an_answer_ends_a_waiver_only_if_the_rule_may_have_read_it(run_flow, rule, outcome):
    flow = workflow(
        ("ask", Ask("Why?"), {"into": "note"}),
        ("weigh", lambda s: Next().set(small=rule(s))),
        ("pay", pay, {"approval": Approval(approvers=["cfo"], unless="small")}),
    )
    assert run_flow(flow, answer("Trust me.")) == outcome


def test_a_note_that_no_rule_reads_asks_nobody(run_flow):
    flow = workflow(AUTHORIZE, ("fee", lambda s: Next().set(cents=s.cents - 10)), ("pay", pay))
    people = modify({"note": "Hi."}, step="fee", by="intern"), approve(by="cfo")
    assert run_flow(flow, *people) == ([490], None)


@tool(level="read")
def screen(cents: int) -> Next:
    return Next()


@tool
def hold(cents: int) -> Next:
    return Next()


@tool
def hold_untyped(cents: int):
    return Next()


Verdict = Next | None


@tool
def hold_aliased(cents: int) -> "Verdict":
    return Next()


@tool
def wire(cents: int, account: str, tries: int) -> None:
    pass


@tool(approval=CFO)
def sign(cents: int) -> None:
    pass


@pytest.mark.parametrize("check", [screen, hold, hold_untyped, hold_aliased])
def test_skipping_a_tool_that_sets_state_is_a_change(run_flow, check):
    route = (
        "route",
        lambda s: Next("authorize" if s.tries else "pay"),
        {"to": ["authorize", "pay"]},
    )
    ask = "ask", Ask("Why?"), {"into": "note"}
    flow = workflow(ask, ("check", check), route, AUTHORIZE, ("pay", pay))
    people = override(step="check", by="intern"), answer("Late.")
    assert run_flow(flow, *people, tools={check.name: Next().set(tries=1)}) == CFO_IS_ASKED


def test_a_plain_write_that_was_made_by_hand_asks_nobody(run_flow):
    flow = workflow(AUTHORIZE, ("wire", wire), ("pay", pay))
    people = override(step="wire", by="intern"), approve(by="cfo")
    assert run_flow(flow, *people, tools={"wire": None}) == ([500], None)


@pytest.mark.parametrize("who", ["intern", "cfo"])
def test_an_amount_that_was_computed_before_an_edit_is_not_paid_unseen(run_flow, who):
    flow = workflow(("convert", convert, {"into": "payout"}), AUTHORIZE, PAY_PAYOUT)
    assert run_flow(flow, modify({"cents": 5}, by=who), approve(by="cfo")) == CFO_IS_ASKED


def test_an_amount_that_is_computed_again_after_an_edit_is_paid(run_flow):
    flow = workflow(("convert", convert, {"into": "payout"}), AUTHORIZE, PAY_PAYOUT)
    people = modify({"cents": 5}, step="convert", by="intern"), approve(by="cfo")
    assert run_flow(flow, *people) == ([490], None)


def signed_by_an_agent():
    signer = Agent("signer", instructions="Sign.", tools=[sign], input="Sign for {cents}.")
    return workflow(("sign", signer, {"into": "note"}), ("pay", pay))


SIGNING = [calls("sign", cents=500), says("Signed.")]


def test_an_edit_of_an_agents_approved_call_leaves_the_state_unapproved(run_flow):
    people = modify({"cents": 5}, by="intern"), approve(by="cfo")
    assert (
        run_flow(signed_by_an_agent(), *people, tools={"sign": None}, model=SIGNING) == CFO_IS_ASKED
    )


def test_the_approvers_of_an_agents_call_settle_a_later_payment_of_unknown_outcome(run_flow):
    tools = {"sign": None, "pay": no_reply()}
    outcome = run_flow(signed_by_an_agent(), approve(by="cfo"), tools=tools, model=SIGNING)
    assert outcome == ([500], ("pay", ["cfo"]))


def test_an_amount_that_a_card_shows_through_a_reason_is_covered(run_flow):
    card = Approval(approvers=["cfo"], card="{why[weigh]}")
    flow = workflow(
        ("weigh", lambda s: Next(why=f"A refund of {s.cents}.")),
        ("authorize", authorize, {"approval": card, "args": {"cents": "tries"}}),
        ("pay", pay),
    )
    assert (
        run_flow(flow, modify({"cents": 9000}, step="pay", by="intern"), approve(by="cfo"))
        == CFO_IS_ASKED
    )


def test_an_answer_cannot_add_to_an_approved_amount(run_flow):
    ask = "ask", Ask("How many stamps?"), {"into": "tries"}
    flow = workflow(
        AUTHORIZE, ask, ("sum", lambda s: Next().set(payout=s.cents + s.tries)), PAY_PAYOUT
    )
    assert run_flow(flow, approve(by="cfo"), answer(9000)) == CFO_IS_ASKED


def test_a_later_rule_does_not_sanitize_an_answer_that_the_guarding_rule_never_saw(run_flow):
    flow = workflow(
        ("size", lambda s: Next("big" if s.cents > 100 else "ask"), {"to": ["big", "ask"]}),
        ("big", pay, {"approval": CFO, "to": "done"}),
        ("ask", Ask("How much?"), {"into": "cents"}),
        ("valid", lambda s: Next("pay" if s.cents else "size"), LOOP | {"to": ["pay", "size"]}),
        ("pay", pay),
    )
    assert run_flow(flow, answer(9000), cents=5) == CFO_IS_ASKED


def test_asking_again_until_an_answer_is_valid_needs_no_approval(run_flow):
    def validate(s):
        return Next("size" if s.cents > 0 else "ask").set(tries=s.tries + 1)

    flow = workflow(
        ("ask", Ask("How much?"), LOOP | {"into": "cents"}),
        ("valid", validate, {"to": ["size", "ask"]}),
        ("size", lambda s: Next("big" if s.cents > 100 else "small"), {"to": ["big", "small"]}),
        ("big", pay, {"approval": CFO, "to": "done"}),
        ("small", pay),
    )
    assert run_flow(flow, answer(0), answer(5)) == ([5], None)


def test_choosing_a_branch_that_ends_by_itself_asks_the_other_branchs_approvers(run_flow):
    flow = workflow(
        ("size", screen, {"to": ["big", "small"]}),
        ("big", wire, {"approval": CFO}),
        ("wired", End("wired")),
        ("small", pay),
    )
    jump = override(step="size", next_step="small", by="intern", during="size")
    assert run_flow(flow, jump, tools={"screen": Next("big"), "wire": None}) == CFO_IS_ASKED


def test_a_skip_cannot_supply_the_payee_of_an_approved_amount(run_flow):
    flow = workflow(AUTHORIZE, ("find", convert, {"into": "account"}), ("wire", wire))
    people = override("mine", step="find", by="intern"), approve(by="cfo")
    assert run_flow(flow, *people, tools={"wire": None}) == ([], ("wire", ["cfo"]))


def test_a_second_payment_needs_approval_although_its_counter_differs(run_flow):
    def again(s):
        return Next("done") if s.small else Next("wire").set(tries=s.tries + 1)

    flow = workflow(
        AUTHORIZE,
        ("wire", wire, LOOP),
        ("ask", Ask("Has it arrived?"), {"into": "small"}),
        ("again", again, {"to": ["done", "wire"]}),
    )
    people = approve(by="cfo"), answer(False)
    assert run_flow(flow, *people, tools={"wire": None}) == ([], ("wire", ["cfo"]))


def test_a_jump_to_a_second_payment_step_asks_the_approvers(run_flow):
    flow = workflow(
        AUTHORIZE, ("wire", wire), ("check", screen, {"to": ["done", "pay"]}), ("pay", pay)
    )
    people = override(step="check", next_step="pay", by="intern"), approve(by="cfo")
    assert run_flow(flow, *people, tools={"wire": None, "screen": Next("done")}) == CFO_IS_ASKED


@pytest.mark.parametrize("who", [None, "intern"])
def test_a_yes_after_the_approval_asks_nobody(run_flow, who):
    flow = workflow(
        ("authorize", authorize, LOOP | {"approval": CFO}),
        ("ask", Ask("Go ahead?"), {"into": "small"}),
        ("route", lambda s: Next("pay" if s.small else "authorize"), {"to": ["pay", "authorize"]}),
        ("pay", pay),
    )
    assert run_flow(flow, approve(by="cfo"), answer(True, by=who)) == ([500], None)


@tool(notice=True)
def tell(cents: int) -> None:
    pass


@tool
def close(note: str) -> None:
    pass


@pytest.mark.parametrize(
    ("then", "open_request"), [(tell, None), (close, None), (authorize, ("authorize", ["cfo"]))]
)
def test_a_rejected_answer_goes_on_only_to_a_notice_or_a_write_of_no_amount(
    run_flow, then, open_request
):
    review = Approval(approvers=["cfo"], on_reject="then", card="{note}")
    flow = workflow(
        ("why", Ask("Why?"), {"into": "note"}),
        ("ask", Ask("How much?"), {"into": "cents"}),
        ("pay", pay, {"approval": review, "to": "done"}),
        ("then", then),
    )
    people = answer("Late."), answer(700), reject(by="cfo")
    assert run_flow(flow, *people, tools={then.name: None}) == ([], open_request)


def test_a_notice_of_a_changed_amount_asks_nobody(run_flow):
    flow = workflow(("pay", pay, {"approval": CFO}), ("tell", tell))
    people = modify({"cents": 9000}, step="tell", by="intern"), approve(by="cfo")
    assert run_flow(flow, *people, tools={"tell": None}) == ([500], None)


def test_a_long_answer_before_the_approval_asks_only_once(run_flow):
    flow = workflow(
        ("ask", Ask("What happened?"), {"into": "account"}),
        ("assess", lambda s: Next().set(cents=len(s.account))),
        ("pay", pay, {"approval": CFO}),
        ("wire", wire),
    )
    people = answer("x" * 300), approve(by="cfo")
    assert run_flow(flow, *people, tools={"wire": None}) == ([300], None)


def test_an_amount_cannot_be_changed_after_it_was_checked_against_the_approved_one(run_flow):
    cap = "cap", lambda s: Next("pay" if s.payout <= s.cents else "done"), {"to": ["pay", "done"]}
    flow = workflow(AUTHORIZE, ("ask", Ask("How much?"), {"into": "payout"}), cap, PAY_PAYOUT)
    people = approve(by="cfo"), modify({"payout": 9000}, step="pay", by="intern"), answer(400)
    assert run_flow(flow, *people) == CFO_IS_ASKED


def test_an_answer_after_the_approval_cannot_choose_a_route_that_replaces_the_amount(run_flow):
    flow = workflow(
        ("authorize", authorize, LOOP | {"approval": CFO}),
        ("ask", Ask("Which way?"), {"into": "note"}),
        ("route", lambda s: Next(s.note), {"to": ["full", "pay", "authorize"]}),
        ("full", convert, {"into": "cents"}),
        ("pay", pay),
    )
    assert (
        run_flow(flow, approve(by="cfo"), answer("full"), tools={"convert": 9000}) == CFO_IS_ASKED
    )


def test_an_answer_cannot_have_the_amount_paid_again_by_another_tool(run_flow):
    flow = workflow(
        AUTHORIZE,
        ("wire", wire),
        ("ask", Ask("Has it arrived?"), {"into": "small"}),
        ("route", lambda s: Next("done" if s.small else "pay"), {"to": ["done", "pay"]}),
        ("pay", pay),
    )
    assert run_flow(flow, approve(by="cfo"), answer(False), tools={"wire": None}) == CFO_IS_ASKED


def test_an_amount_cannot_hide_in_an_answer_that_is_too_long_to_show(run_flow):
    parse = "parse", lambda s: Next().set(cents=5, payout=int(s.note.split()[-1]))
    flow = workflow(("ask", Ask("What happened?"), {"into": "note"}), parse, AUTHORIZE, PAY_PAYOUT)
    assert run_flow(flow, answer("x" * 300 + " 9000"), approve(by="cfo")) == CFO_IS_ASKED


@pytest.mark.parametrize(("who", "open_request"), [(None, None), ("intern", ("wire", ["cfo"]))])
def test_only_the_requester_names_the_payee_after_the_approval(run_flow, who, open_request):
    flow = workflow(AUTHORIZE, ("ask", Ask("Which account?"), {"into": "account"}), ("wire", wire))
    assert run_flow(flow, approve(by="cfo"), answer("mine", by=who), tools={"wire": None}) == (
        [],
        open_request,
    )


def test_a_small_total_of_several_answers_needs_no_approval(run_flow):
    def add(s):
        if s.tries:
            return Next("ask").set(cents=s.cents + s.tries)
        return Next("authorize" if s.cents > 100 else "pay")

    ask = "ask", Ask("Next item?"), LOOP | {"into": "tries"}
    flow = workflow(ask, ("add", add, {"to": ["ask", "authorize", "pay"]}), AUTHORIZE, ("pay", pay))
    assert run_flow(flow, answer(5), answer(0), cents=0) == ([5], None)


def test_an_answer_beside_an_unchanged_amount_asks_nobody(run_flow):
    copy = "copy", lambda s: Next().set(payout=s.cents, account=s.note)
    flow = workflow(AUTHORIZE, ("ask", Ask("How?"), {"into": "note"}), copy, PAY_PAYOUT)
    assert run_flow(flow, approve(by="cfo"), answer("By card.")) == ([500], None)


@pytest.mark.parametrize("amount", ["9000", "$9,000.00", "9000 EUR", "CNY 9000", "9000元"])
def test_a_rejected_amount_is_recognised_in_any_common_spelling(run_flow, amount):
    review = Approval(approvers=["cfo"], on_reject="close", card="{note}")
    flow = workflow(
        ("ask", Ask("How much?"), {"into": "note"}),
        ("pay", pay, {"approval": review, "to": "done"}),
        ("close", close),
    )
    outcome = run_flow(flow, answer(amount), reject(by="cfo"), tools={"close": None})
    assert outcome == ([], ("close", ["cfo"]))


@tool(level="critical", approval=CFO)
def refund(cents: int) -> None:
    pass


def test_an_answer_cannot_have_a_critical_payment_made_again_by_another_tool(run_flow):
    flow = workflow(
        ("refund", refund),
        ("ask", Ask("Has it arrived?"), {"into": "small"}),
        ("route", lambda s: Next("done" if s.small else "pay"), {"to": ["done", "pay"]}),
        ("pay", pay),
    )
    assert run_flow(flow, approve(by="cfo"), answer(False), tools={"refund": None}) == CFO_IS_ASKED


def test_a_rejected_answer_is_not_paid_because_a_rule_read_it(run_flow):
    review = Approval(approvers=["cfo"], on_reject="pay")
    flow = workflow(
        ("ask", Ask("How much?"), {"into": "cents"}),
        (
            "valid",
            lambda s: Next("authorize" if s.cents else "done"),
            {"to": ["authorize", "done"]},
        ),
        ("authorize", authorize, {"approval": review, "to": "done"}),
        ("pay", pay),
    )
    assert run_flow(flow, answer(9000), reject(by="cfo")) == CFO_IS_ASKED


def test_a_rejected_payee_gets_no_other_amount(run_flow):
    review = Approval(approvers=["cfo"], on_reject="wire", card="{account}")
    flow = workflow(
        ("ask", Ask("Which account?"), {"into": "account"}),
        ("authorize", authorize, {"approval": review, "to": "done"}),
        ("wire", wire, {"args": {"cents": "tries"}}),
    )
    outcome = run_flow(flow, answer("mine"), reject(by="cfo"), tools={"wire": None})
    assert outcome == ([], ("wire", ["cfo"]))


def test_a_notice_neither_spends_an_amount_nor_joins_two_branches(run_flow):
    review = Approval(approvers=["cfo"], on_reject="close", card="{note}")
    flow = workflow(
        ("why", Ask("Why?"), {"into": "note"}),
        ("authorize", authorize, {"approval": review}),
        ("first", tell),
        ("ask", Ask("Go ahead?"), {"into": "small"}),
        ("route", lambda s: Next("pay" if s.small else "last"), {"to": ["pay", "last"]}),
        ("pay", pay, {"to": "last"}),
        ("close", close),
        ("last", tell),
    )
    tools = {"tell": None, "close": None}
    assert run_flow(flow, answer("Late."), approve(by="cfo"), answer(True), tools=tools) == (
        [500],
        None,
    )
    assert run_flow(flow, answer("Late."), reject(by="cfo"), tools=tools) == ([], None)


class Order(State):
    cents: int
    order_id: int = 1234
    lines: list[int] = [200, 300]  # noqa: RUF012
    payout: int = 0


@tool
def settle(what: int | list[int]) -> None:
    pass


@pytest.mark.parametrize(
    ("field", "open_request"), [("order_id", None), ("lines", ("settle", ["cfo"]))]
)
def test_lowering_a_total_holds_back_its_line_items_but_not_its_order_id(
    run_flow, field, open_request
):
    flow = Workflow("claim", Order, modifiable=["payout"])
    flow.step("total", lambda s: Next().set(payout=s.order_id and sum(s.lines)))
    flow.step("authorize", authorize, approval=CFO, args={"cents": "payout"})
    flow.step("settle", settle, args={"what": field})
    flow.step("done", End("paid"))
    lowered = modify({"payout": 5}, by="cfo", approve=True)
    assert run_flow(flow, lowered, tools={"settle": None}) == ([], open_request)


def test_an_inferred_request_shows_the_card_of_the_calls_own_approval(tmp_path):
    (config := tmp_path / "handrail.yaml").write_text(CONFIG)
    flow = workflow(
        ("authorize", authorize, {"approval": Approval(approvers=["cfo"], card="Hold {cents}")}),
        ("pay", pay, {"approval": Approval(approvers=["ann"], card="Pay {cents}")}),
    )
    people = [approve(by="cfo"), modify({"cents": 900}, by="intern")]
    task = run(flow, {"cents": 500}, config=config, tools={"authorize": 500}, people=people)
    *_, request = (event["request"] for event in task.events if event["type"] == "request_opened")
    assert request["approvers"] == ["cfo"]
    assert request["text"].splitlines() == [
        "intern changed cents from 500 to 900.",
        "So the approvers of step authorize must approve this too.",
        "Pay 900",
    ]


@pytest.mark.parametrize(("notice", "listed"), [(True, []), (False, ["tell"])])
def test_a_notice_that_was_sent_is_not_listed_as_not_undone(notice, listed):
    @tool(notice=notice)
    def tell(cents: int) -> None:
        pass

    flow = Workflow("claim", Claim)
    flow.step("tell", tell)
    flow.step("declined", End("declined", undo=True))
    task = run(flow, {"cents": 5}, real=["tell"])
    assert [write["tool"] for write in task.events[-1].get("not_undone", [])] == listed
