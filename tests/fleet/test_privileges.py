"""Tests that a task uses only what its tenant, role and key allow, and shows no sensitive value."""

import asyncio
import hashlib
import json

import pytest
from aiohttp import web
from click.testing import CliRunner

from handrail import HandrailError
from handrail.cli import main
from handrail.core.masking import Mask
from support.rig import ACME, KEYS
from support.world import calls, says

pytestmark = pytest.mark.usefixtures("no_leftovers")

TASK = {"agent": "agent", "input": "Go."}
CARD, CVV, PHRASE = "4111111111111111", "737", 'open "sesame"'


def taking(*names):
    return {"type": "object", "properties": {name: {} for name in names}, "required": list(names)}


def with_clerk(role, **tenant):
    keys = [KEYS["app"], {"key": "clerk", "role": "clerk"}]
    return {"acme": ACME | {"api_keys": keys, "roles": {"clerk": role}} | tenant}


def offered(prompt):
    return {tool["function"]["name"]: tool["function"] for tool in prompt["tools"]}


async def test_a_tool_outside_tenant_or_role_is_neither_offered_nor_run(rig, world):
    world.script(calls("pay"), says("Done."))
    tools = rig.tool("look") | rig.tool("pay") | rig.tool("wipe")
    await rig.start(tools, tenants=with_clerk({"tools": ["look", "wipe"]}, tools=["look", "pay"]))
    await rig.client("clerk").submit("agent", "Go.", wait=30)
    assert (list(offered(world.prompts[0])), world.called) == (["look"], [])
    await rig.submit()
    assert (list(offered(world.prompts[-1])), world.called) == (["look", "pay"], ["pay"])


async def test_an_agent_or_workflow_outside_a_role_is_refused(rig):
    source = """
    from handrail import *

    flow = Workflow("flow", State)
    flow.step("pay", "pay")
    flow.step("done", End("done"))
    """
    tenants = with_clerk({"agents": ["flow"], "tools": []})
    await rig.start(rig.tool("pay"), python=source, tenants=tenants, workers=0)
    with pytest.raises(HandrailError, match=r"no agent or workflow 'agent'; the choices are flow$"):
        await rig.client("clerk").submit("agent", "Go.")
    with pytest.raises(HandrailError, match="needs pay, which you may not use"):
        await rig.client("clerk").submit("flow", {})


@pytest.mark.parametrize(
    ("tenants", "settings"),
    [
        (with_clerk({"tools": []}), {}),
        (with_clerk({}, tools=[]), {}),
        ({"acme": ACME}, {}),
        (with_clerk({}), {"needs_requester": True}),
        (with_clerk({}), {"blocked_words": ["eve"]}),
    ],
    ids=["role narrowed", "tenant narrowed", "role removed", "needs a requester", "word blocked"],
)
async def test_what_is_revoked_while_a_task_waits_does_not_run(rig, world, tenants, settings):
    world.script(calls("pay", to="eve"), says("Done."))
    await rig.start(rig.tool("pay", "critical"), tenants=with_clerk({}))
    await rig.client("clerk").submit("agent", "Go.", task_id="t", wait=30)
    await rig.reconfigure(rig.tool("pay", "critical", **settings), tenants=tenants)
    assert await rig.client().approve("t")
    await rig.reaches("succeeded")
    assert world.called == []


async def test_a_write_can_require_a_requester(rig, world):
    world.script(calls("pay"), says("Done."))
    await rig.start(rig.tool("pay", needs_requester=True))
    await rig.submit()
    assert "signed-in user" in world.prompts[-1]["messages"][-1]["content"]
    await rig.submit(task_id="named", requester="dave")
    await rig.client("alice").submit("agent", "Go.", task_id="own", wait=30)
    assert [request.task_id for request in world.requests] == ["named", "own"]


async def test_pinned_arguments_come_from_the_task_whatever_anyone_says(rig, world):
    world.script(calls("pay", user="eve", cents=5), says("Done."))
    pin = {"user": "requester", "account": "context.crm.account"}
    await rig.start(rig.tool("pay", "critical", parameters=taking(*pin, "cents"), pin=pin))
    given = {"requester": "dave", "context": {"crm": {"account": "A-1"}}}
    await rig.submit(**given)
    await rig.client().approve("t")
    await rig.reaches("succeeded")
    only_cents = taking("cents") | {"additionalProperties": False}
    assert offered(world.prompts[0])["pay"]["parameters"] == only_cents

    assert (await rig.submit(task_id="lacking", requester="dave")).requests == []
    await rig.submit(task_id="edited", **given)
    await rig.client().modify("edited", {"user": "eve"}, approve=True)
    await rig.at_rest("edited")
    assert [r.body for r in world.requests] == [{"user": "dave", "account": "A-1", "cents": 5}]


async def test_allow_lists_and_blocked_words_restrict_arguments(rig, world):
    cases = {
        "plain": {"path": "docs/a.txt", "text": "Hello"},
        "outside": {"path": "etc/a.txt", "text": ""},
        "climbing": {"path": "docs/../a.txt", "text": ""},
        "encoded": {"path": "docs/%2e%2e/a.txt", "text": ""},
        "one of many": {"path": ["docs/a.txt", "b.txt"], "text": ""},
        "nested word": {"path": "docs/a.txt", "text": {"lines": ["Top SECRET"]}},
        "disguised word": {"path": "docs/a.txt", "text": "ｓec\u200bret"},
    }
    world.model = lambda body: (
        calls("send", **case)
        if (case := cases.get(body["messages"][-1]["content"]))
        else says("No.")
    )
    rules = {"allow": {"path": ["docs/*"]}, "blocked_words": ["secret"]}
    await rig.start(rig.tool("send", parameters=taking("path", "text"), **rules))
    await rig.enqueue(cases)
    await rig.all_succeed(len(cases))
    assert [request.task_id for request in world.requests] == ["plain"]
    assert (await rig.events("call_abandoned", task_id="outside"))[0]["cause"] == "forbidden"


async def test_sensitive_values_reach_tools_and_no_reader(rig, world):
    secrets = {"card": CARD, "cvv": CVV, "phrase": PHRASE}
    world.script(calls("look"), calls("pay", **secrets, cents=500), says(f"{CARD} was declined."))
    world.tools["look"] = lambda _: {"owner": {"card": int(CARD)}, "again": int(CARD)}
    world.tools["pay"] = lambda _: web.Response(status=400, text=f"{CARD}, cvv {CVV}: {PHRASE}?")
    approval = {"card": "Charge {card} ({cvv})?"}
    tools = rig.tool("look", "read") | rig.tool(
        "pay",
        "critical",
        parameters=taking(*secrets),
        sensitive=list(secrets),
        approval=approval,
    )
    await rig.start(tools)
    caller = await rig.amqp()
    news = await caller.subscribe("acme.#")
    (request,) = (await rig.submit(f"Pay with {CARD}.")).requests
    assert request.arguments == {"card": "****1111", "cvv": "****", "phrase": "****", "cents": 500}
    assert request.text == "Charge ****1111 (****)?"
    await rig.client().approve("t", comment=f"I know {CARD}")
    assert (await rig.reaches("succeeded")).output == "****1111 was declined."
    assert world.requests_to("pay")[0].body == secrets | {"cents": 500}

    async def get(path, accept="*/*"):
        return (await rig.request("GET", f"/v1/tasks{path}", "alice", {"Accept": accept})).text

    where = ["--url", rig.urls["intake"], "--key", KEYS["alice"]]
    show = await asyncio.to_thread(CliRunner().invoke, main, ["show", "t", *where])
    assert show.exit_code == 0
    for shown in [
        await get("/t/events"),
        await get("/t/events", "text/event-stream"),
        await get("/t/prompts"),
        json.dumps([await caller.reply(news) for _ in range(2)]) + await get("") + await get("/t"),
        show.output,
    ]:
        assert "****1111" in shown
        assert [
            s for s in (CARD, "sesame", f'"{CVV}', f"cvv {CVV}", f"({CVV})") if s in shown
        ] == []


async def test_a_value_that_matches_one_of_our_own_words_breaks_nothing(rig, world):
    world.script(calls("pay", word="approv"), says("Done."))
    await rig.start(rig.tool("pay", "critical", sensitive=["word"]))
    (request,) = (await rig.submit()).requests
    assert (request.kind, request.arguments) == ("approval", {"word": "****"})


@pytest.mark.parametrize(
    ("value", "shown"),
    [("+86 138 0013 8000", "****8000"), ("correct-horse-1234", "****"), ({"a": CARD}, "****")],
)
def test_only_a_long_number_shows_its_last_digits_when_masked(value, shown):
    assert Mask(["it"]).hide({"result": {"it": value}}) == {"result": {"it": shown}}


async def test_each_scope_allows_only_its_own_operations(rig, world):
    world.script(calls("pay"), says("Done."))
    scopes = ("submit", "read", "intervene", "admin")
    keys = [KEYS["app"], *({"key": scope, "scopes": [scope]} for scope in scopes)]
    await rig.start(rig.tool("pay", "critical"), tenants={"acme": ACME | {"api_keys": keys}})
    allowed = {}
    for scope in scopes:
        await rig.submit(task_id=scope)
        path = f"/v1/tasks/{scope}"
        tried = {
            "submit": await rig.request("POST", "/v1/tasks", scope, json=TASK),
            "list": await rig.request("GET", "/v1/tasks", scope),
            "show": await rig.request("GET", path, scope),
            "events": await rig.request("GET", f"{path}/events", scope),
            "prompts": await rig.request("GET", f"{path}/prompts", scope),
        }
        assert {reply.status_code for reply in tried.values()} <= {200, 202, 403}
        allowed[scope] = [name for name, reply in tried.items() if reply.is_success]
        allowed[scope] += ["abort"] * bool(await rig.client(scope).abort(scope))
    assert allowed == {
        "submit": ["submit"],
        "read": ["list", "show", "events"],
        "intervene": ["abort"],
        "admin": ["submit", "list", "show", "events", "prompts", "abort"],
    }
    assert (await rig.client("read").confirm("read", "answer", result=1)).reason == "not_entitled"
    assert await rig.events("intervened", task_id="read") == []


async def test_a_key_may_be_configured_as_its_hash_which_is_no_key(rig):
    stored = "sha256:" + hashlib.sha256(b"the-key-0123456789").hexdigest()
    await rig.start(tenants={"acme": {"api_keys": [stored]}}, workers=0)
    keys = ("the-key-0123456789", stored, stored.removeprefix("sha256:"))
    statuses = [(await rig.request("GET", "/v1/tasks", key)).status_code for key in keys]
    assert statuses == [200, 401, 401]


async def test_a_key_with_a_role_neither_answers_nor_recalls_other_tasks(rig, world):
    keys = ["app-key-0123456789", {"key": "web-key", "role": "visitor"}]
    tenant = {
        "api_keys": keys,
        "roles": {"visitor": {}},
        "operators": {"alice": {"api_key": "alice-key-0123456789"}},
    }
    world.script(calls("ask_user", question="Which?"), says("Secret."))
    await rig.start(agent={"tools": ["ask_user"]}, tenants={"acme": tenant})
    await rig.submit(conversation_id="c")
    assert (await rig.client("web-key").answer("t", "Mine.")).reason == "not_entitled"
    assert await rig.client("app").answer("t", "This.")
    assert (await rig.at_rest()).output == "Secret."
    await rig.client("web-key").submit("agent", "Go.", task_id="w", conversation_id="c", wait=30)
    assert "Secret." not in str(world.prompts[-1])
    assert await rig.client("web-key").answer("w", "Mine.")
