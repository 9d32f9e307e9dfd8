"""Tests `handrail.testing.run`, as users' tests call it."""

import asyncio
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from pydantic import BaseModel

from handrail import (
    Agent,
    Approval,
    Ask,
    Context,
    End,
    Http,
    Intent,
    Next,
    Sleep,
    State,
    Tool,
    ToolError,
    Workflow,
    tool,
)
from handrail.config import ConfigError
from handrail.testing import (
    ScriptError,
    abort,
    answer,
    approve,
    calls,
    escalate,
    fails,
    in_turn,
    no_reply,
    reject,
    retry,
    run,
    run_async,
    says,
    silence,
    unavailable,
    wait,
)

ran = []


@pytest.fixture(autouse=True)
def nothing_has_run():
    ran.clear()


@tool(level="read")
def look(sku: str) -> int:
    ran.append("look")
    return 3


def release(sku: str) -> None:
    ran.append("release")


@tool(undo=release, sensitive=["card"])
def hold(sku: str, card: str = "") -> None:
    ran.append("hold")


@tool(approval=Approval(required=2, expires_in="1h", escalate_to=["boss"], via="slack"))
def pay(cents: int) -> None:
    ran.append("pay")


shop = Agent("shop", "Sell for {{ tenant }}.", tools=[look, hold, pay])
LOOK, HOLD, PAY = calls("look", sku="A"), calls("hold", sku="A"), calls("pay", cents=5)
DONE = says("Done.")


class Note(State):
    text: str
    reply: str = ""
    sent_at: str = ""


@tool(level="read")
def clock(ctx: Context) -> Next:
    return Next().set(sent_at=f"{ctx.now():%F}")


later = Workflow("later", Note)
later.step("nap", Sleep("30d"))
later.step("ask", Ask("Send {text}?").otherwise(End("forgotten")), into="reply")
later.step("stamp", clock)
later.step("sent", End("sent", output=["reply"]))


def test_a_result_tells_what_happened(capsys):
    task = run(shop, "One A.", model=[[LOOK, HOLD], DONE], tools={"look": 7, "hold": None})
    assert (task.status, task.output, task.turns) == ("succeeded", "Done.", 2)
    assert task.calls == [("look", {"sku": "A"}), ("hold", {"sku": "A"})]
    assert task.writes == [HOLD]
    system, *_, stock, held = task.prompts[1]["messages"]
    assert (system["content"], stock["content"], held["content"]) == (
        "Sell for default.",
        "7",
        "Done.",
    )
    assert capsys.readouterr().out == f"{task}\n"


@pytest.mark.parametrize(
    ("script", "complaint", "last_line"),
    [
        ({"model": [LOOK], "tools": {"look": 1}}, "`model` has no reply left", "returned 1"),
        ({"model": [DONE, LOOK]}, 'unused: the model never calls look {"sku":"A"}', "succeeded"),
        ({"model": [PAY, DONE]}, "waits for a person to approve or reject", "pay needs approval"),
        ({"model": [DONE], "people": [approve()]}, "nobody got to approve", "succeeded"),
        ({"model": [DONE], "people": [abort(during="pay")]}, "abort during pay", "succeeded"),
        ({"model": [DONE], "tools": {"look": in_turn(1)}}, "1 more time", "succeeded"),
        ({"model": [LOOK] * 2, "tools": {"look": in_turn(1)}}, "no stub is left", "look"),
        ({"model": [PAY], "people": [retry()]}, "refused as wrong_decision", "Refused"),
        ({"model": [PAY], "people": [reject(refused="expired")]}, "was applied", "reject"),
        (
            {"model": [HOLD], "tools": {"hold": no_reply()}, "people": [silence()]},
            "never expires",
            "Unknown outcome of hold",
        ),
    ],
)
def test_a_task_that_departs_from_its_script_fails_with_its_journal(script, complaint, last_line):
    with pytest.raises(ScriptError) as caught:
        run(shop, "Go.", **script)
    problems, journal = str(caught.value).split("\n\n")
    assert complaint in problems
    assert journal.startswith("task     Task accepted (shop): Go.")
    assert last_line in journal.splitlines()[-1]


@pytest.mark.parametrize(
    ("script", "name"),
    [
        ({"model": [LOOK]}, "look"),
        ({"model": [HOLD], "real": ["look", "pay"]}, "hold"),
        ({"model": [PAY], "people": [approve(), approve()]}, "pay"),
        ({"model": [HOLD, fails()], "tools": {"hold": None}}, "hold.undo"),
    ],
)
def test_no_tool_runs_unless_it_is_named(script, name):
    with pytest.raises(ScriptError, match=f"{name} was called; give it a stub"):
        run(shop, "Go.", **script)
    assert ran == []


@pytest.mark.parametrize(
    ("stubs", "wanted"), [({}, ["hold", "release"]), ({"hold.undo": 1}, ["hold"])]
)
def test_a_real_tool_brings_its_companions_unless_they_are_stubbed(stubs, wanted):
    assert run(shop, "Go.", model=[HOLD, fails()], real=["hold"], tools=stubs).status == "failed"
    assert ran == wanted


async def test_a_real_write_gets_a_new_key_in_each_run(world):
    agent = Agent("a", tools=[Tool(name="send", http=Http(f"{world.url}/tools/send"))])
    for _ in range(2):
        await run_async(agent, "Go.", model=[calls("send"), DONE], real=["send"])
    assert len({request.key for request in world.requests}) == 2


async def test_an_async_test_shares_its_loop_with_the_stubs():
    stock = asyncio.get_running_loop().create_future()
    asyncio.get_running_loop().call_soon(stock.set_result, 9)
    task = await run_async(shop, "Go.", model=[LOOK, DONE], tools={"look": lambda: stock})
    assert task.prompts[1]["messages"][-1]["content"] == "9"
    with pytest.raises(RuntimeError, match="await run_async"):
        run(shop, "Go.")


def refuse(sku):
    raise ToolError(f"no {sku}")


@pytest.mark.parametrize(
    ("stub", "attempts", "told"),
    [
        (lambda sku: sku * 2, 1, "AA"),
        (lambda ctx, **arguments: [ctx.attempt, arguments], 1, '[1,{"sku":"A"}]'),
        (refuse, 1, "Error: no A"),
        (ToolError("gone"), 1, "Error: gone"),
        (fails("gone"), 1, "Error: gone"),
        (unavailable("busy"), 4, "Error: busy"),
        (in_turn(no_reply(), ConnectionError(), lambda: 5), 3, "5"),
    ],
)
def test_each_kind_of_stub_gives_its_outcome(stub, attempts, told):
    task = run(shop, "Go.", model=[LOOK, DONE], tools={"look": stub})
    assert task.calls == [LOOK] * attempts
    assert task.prompts[1]["messages"][-1]["content"].splitlines()[0] == told


@pytest.mark.parametrize(("found", "attempts"), [("receipt", 1), (None, 2), (False, 2)])
def test_a_stubbed_reconcile_answers_as_a_function_would(found, attempts):
    send = tool(lambda: None, name="send", reconcile=lambda: None)
    tools = {"send": lambda ctx: no_reply() if ctx.attempt == 1 else "ok", "send.reconcile": found}
    task = run(Agent("a", tools=[send]), "Go.", model=[calls("send"), DONE], tools=tools)
    assert task.writes == [("send", {})] * attempts


def test_an_isolated_tool_runs_with_no_configuration():
    apart = tool(look.function, level="read", isolated=True)
    task = run(Agent("a", tools=[apart]), "Go.", model=[LOOK, DONE], real=["look"])
    assert task.prompts[1]["messages"][-1]["content"] == "3"


def test_a_failed_assertion_in_a_stub_fails_the_test():
    def stub(sku):
        assert sku == "B", "wrong sku"

    with pytest.raises(AssertionError, match="wrong sku"):
        run(shop, "Go.", model=[LOOK, DONE], tools={"look": stub})


@pytest.mark.parametrize(
    ("people", "status", "elapsed"),
    [
        ([approve()], "waiting", 0),
        ([wait("59m"), approve(), approve()], "succeeded", 59),
        ([approve(by="bob"), approve(by="bob", refused="already_approved")], "waiting", 0),
        ([escalate(), approve(by="bob", refused="not_entitled")], "waiting", 0),
        ([wait("2h"), approve(refused="expired")], "aborted", 60),
        ([approve(), silence()], "aborted", 60),
    ],
)
def test_scripted_people_decide_requests_and_advance_the_clock(people, status, elapsed):
    paid = status == "succeeded"
    task = run(shop, "Go.", model=[PAY, *[DONE] * paid], tools={"pay": None}, people=people)
    assert (task.status, task.elapsed) == (status, timedelta(minutes=elapsed))
    assert task.writes == [PAY] * paid
    assert [request.tool for request in task.requests] == ["pay"] * (status == "waiting")


def test_a_workflow_sleeps_for_a_month_at_once():
    new_year = datetime(2030, 1, 1, tzinfo=UTC)
    task = run(later, {"text": "hi"}, people=[answer("yes")], real=["clock"], now=new_year)
    assert (task.output, task.state["sent_at"]) == ({"reply": "yes"}, "2030-01-31")
    assert task.steps == ["nap", "ask", "stamp", "sent"]
    assert run(later, {"text": "hi"}, people=[silence()]).outcome == "forgotten"


def test_intents_typed_answers_and_conversations():
    class Pick(BaseModel):
        sku: str

    agent = Agent("pick", output=Pick, intent=Intent(Pick, model="small"))
    replies = [says({"sku": "wanted"}), says({"sku": 1}), says(Pick(sku="A"))]
    task = run(agent, "That one.", model=replies, history=[("Which?", {"sku": "B"})])
    assert (task.output, task.turns) == ({"sku": "A"}, 2)
    _, question, earlier, request = (m["content"] for m in task.prompts[0]["messages"])
    assert (question, earlier, "wanted" in request) == ("Which?", '{"sku":"B"}', True)


def test_a_failure_shows_no_sensitive_value_and_no_escape():
    with pytest.raises(ScriptError) as caught:
        secret = calls("hold", sku="A", card="4111111111111111")
        run(shop, "Use 4111111111111111", model=[secret, secret], tools={"hold": fails("\x1b[2J")})
    assert "****1111" in str(caught.value)
    assert "41111" not in str(caught.value)
    assert "\x1b" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"tools": {"lok": 1}}, "did you mean 'look'"),
        ({"real": ["hold.undoo"]}, "did you mean 'hold.undo'"),
        ({"real": "look"}, "must be a list"),
        ({"real": ["look"], "tools": {"look": 1}}, "also has a stub"),
        ({"tools": {"look": [unavailable(), 1]}}, "use in_turn"),
        ({"tools": {"look": unavailable}}, r"write unavailable\(\)"),
        ({"model": ["Done."]}, r"write says\(...\)"),
        ({"model": DONE}, "must be a list"),
        ({"model": "real"}, "needs config"),
        ({"people": [approve]}, r"write approve\(\)"),
        ({"people": [abort(during="hodl")]}, "did you mean 'hold'"),
        ({"poeple": []}, "did you mean 'people'"),
        ({"tenant": "acme"}, "the choices are default"),
        ({"now": datetime.fromisoformat("2030-01-01")}, "time zone"),
    ],
)
def test_a_mistake_in_a_test_is_named(options, complaint):
    with pytest.raises((ValueError, TypeError), match=complaint):
        run(shop, "Go.", **options)


PRODUCTION = """
archive: ${ARCHIVE}
models: {default: {kind: tgi, url: "${MODEL_URL}", api_key: "${MODEL_KEY}"}}
tools:
  refund:
    http: {url: "https://${SHOP_HOST}:${SHOP_PORT}/r", headers: {Authorization: "Bearer ${KEY}"}}
    approval: {approvers: [finance], via: wecom}
  notify: {http: {url: "{settings.chat}/n", headers: {X-Key: "{secrets.chat}"}}}
agents: {desk: {instructions: "${GREETING:-Hello}", tools: [refund, notify]}}
tenants:
  acme:
    api_keys: ["${APP_KEY}"]
    operators: {alice: {api_key: "${ALICE_KEY}", accounts: {wecom: a}}, bob: {api_key: "${BOB}"}}
    groups: {finance: [alice]}
    max_running: ${MOST}
    settings: {chat: "${CHAT_URL}"}
    secrets: {chat: "${CHAT_KEY}"}
    webhooks: {secret: "${HOOK}", allow: ["${HOOK_URL}"]}
channels:
  wecom: {kind: wecom_app, corp_id: w, agent_id: "${ID}", secret: "${S}", token: "${T}",
          encoding_aes_key: "${AES}"}
"""


def test_a_project_loads_without_its_secrets_from_any_folder_within(monkeypatch):
    Path("handrail.yaml").write_text(PRODUCTION)
    Path("tests").mkdir()
    monkeypatch.chdir("tests")
    people = [approve(by="bob", refused="not_entitled"), approve(by="alice")]
    task = run("desk", "Go.", model=[calls("refund"), DONE], tools={"refund": 1}, people=people)
    assert (task.tenant, task.writes) == ("acme", [("refund", {})])


@pytest.mark.parametrize(
    ("options", "variable"),
    [
        ({"real": ["refund"]}, "SHOP_HOST"),
        ({"real": ["notify"]}, "CHAT_"),
        ({"model": "real"}, "MODEL_URL"),
    ],
)
def test_nothing_real_is_called_with_a_placeholder_for_a_missing_variable(options, variable):
    Path("handrail.yaml").write_text(PRODUCTION)
    with pytest.raises(ValueError, match=f"needs {variable}"):
        run("desk", "Go.", **options)


def test_a_variable_that_changes_behaviour_must_be_set():
    Path("handrail.yaml").write_text(PRODUCTION.replace(":-Hello", ""))
    with pytest.raises(ConfigError, match="GREETING is not set"):
        run("desk", "Go.")
