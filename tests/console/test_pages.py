"""Tests what the console's pages say and what their forms do, without a browser."""

import html
import re
from datetime import timedelta, timezone

from aiohttp import web

from handrail.intervention.console import tasks
from support.rig import ACME
from support.waiting import until
from support.world import calls, says

HAIR_TRIGGER = {"above": 0, "pause": "1h"}
WORKFLOW = """
from handrail import *

class Order(State):
    shipping_address: str
    cents: int

flow = Workflow("flow", Order, modifiable=["shipping_address"])
flow.step("hold", "hold")
flow.step("ship", "ship", args={"to": "shipping_address"})
flow.step("sms", "sms")
flow.step("done", End("done"))
"""


def found(pattern, page):
    return [html.unescape(text) for text in re.findall(pattern, page, re.DOTALL)]


async def test_tasks_are_found_by_status_agent_label_and_time(rig, world, visit):
    agents = {name: {"instructions": "Help.", "tools": ["pay"]} for name in ("agent", "other")}
    await rig.start(rig.tool("pay", "critical"), agents=agents)
    await rig.submit(task_id="a/?#&<b>", labels={"region": "华东", "tier": "1"})
    world.script(calls("pay"))
    second = await rig.submit(task_id="b", agent="other", labels={"region": "华东"})
    visitor = await visit()
    in_beijing = second.created_at.astimezone(timezone(timedelta(hours=8)))
    zone, time = {"zone": "Asia/Shanghai"}, in_beijing.replace(tzinfo=None).isoformat()

    for query, ids in [
        ({}, ["b", "a/?#&<b>"]),
        ({"status": "waiting"}, ["b"]),
        ({"agent": "agent"}, ["a/?#&<b>"]),
        ({"label": "region=华东, tier=1"}, ["a/?#&<b>"]),
        ({"label": "region=华东", "status": "failed"}, []),
        (zone | {"since": time}, ["b"]),
        (zone | {"until": time}, ["a/?#&<b>"]),
    ]:
        page = await visitor.text("/tasks", **query)
        assert found(r'class="id" href="[^"]+">(.*?)</a>', page) == ids, query
    (address,) = found(r'class="id" href="\.([^"]+)"', page)
    assert found("<h1.*?>(.*?)</h1>", (await visitor.get(address)).text) == ["a/?#&<b>"]

    for path, status, cause in [
        ("/tasks?label=region", 422, "key=value"),
        ("/tasks?status=lost", 422, "status"),
        ("/tasks?since=soon", 422, "since is not a time"),
        ("/tasks?since=2027-01-01T00:00&zone=../x", 422, "known zone"),
        ("/?cursor=²", 422, "cursor must be a number"),
        ("/task?task=nobody", 404, "there is no task"),
        ("/event?task=b&n=99", 404, "no such event"),
        ("/tools", 403, "admin"),
    ]:
        page = await visitor.get(path)
        assert (page.status_code, cause in found('role="alert">(.*?)<', page.text)[0]) == (
            status,
            1,
        )


async def test_a_prompt_is_shown_as_it_was_sent_without_its_secrets(rig, world, visit, monkeypatch):
    secret = "sEcReT" * 60  # The result is cut off in the middle of this secret.
    world.script(calls("find"), calls("pay", token=secret, pin=73), says("Done."))
    world.tools["find"] = lambda _: {"token": secret, "pin": 73}
    find = rig.tool("find", "read", sensitive=["token", "pin"], max_chars=200)
    await rig.start(find | rig.tool("pay"), agent={"instructions": "Help <b>now</b>."})
    await rig.submit()
    assert "sEcReT" in world.prompts[1]["messages"][-1]["content"]
    visitor, events = await visit(), await rig.events()

    pages = [await visitor.text("/event", task="t", n=n) for n in range(len(events))]
    first, *later = [page for page in pages if "Matches the journal" in page]
    sent = [message["content"] for message in world.prompts[0]["messages"]]
    assert (found("</span><pre>(.*?)</pre>", first), len(later)) == (sent, 2)
    prompts = await rig.client().prompts("t")
    assert [turn["exact"] for turn in prompts] == [True] * 3
    for page in [*pages, await visitor.text("/task", task="t"), str(prompts)]:
        assert not re.search(r"sEcR|pin\W+73|<b>", html.unescape(page).replace("Help <b>", ""))

    monkeypatch.setattr(tasks, "TIMELINE_PAGE_SIZE", 2)
    page = await visitor.text("/task", task="t")
    assert ("Task accepted" in page, "Ended: succeeded" in page) == (False, True)
    assert f"from={len(events) - 4}" in page


async def test_a_workflow_is_edited_through_its_state_and_a_failure_settled(rig, world, visit):
    world.tools["sms"] = lambda _: web.Response(status=400)
    parameters = {"properties": {"to": {"type": "string"}, "cents": {"type": "integer"}}}
    ship = rig.tool("ship", "critical", final=True, parameters=parameters)
    tools = rig.tool("hold") | ship | rig.tool("sms")
    await rig.start(tools, python=WORKFLOW)
    view, visitor = await rig.submit({"shipping_address": "A", "cents": 5}, "flow"), await visit()
    page = await visitor.text("/request", task="t", id=view.requests[0].request_id)
    assert found(r'<input name="(\[.*?)"', page) == ['["to"]']

    assert (await visitor.decide(view, "save", **{'["to"]': "B", '["cents"]': "9"})).is_success
    view = await rig.at_rest()
    assert (view.requests[0].arguments, world.requests_to("ship")) == ({"to": "B", "cents": 5}, [])
    for decision in ("approve", "retry", "skip"):
        assert (await visitor.decide(view, decision)).is_success
        view = await rig.at_rest()
    assert (view.status, world.called) == ("succeeded", ["hold", "ship", "sms", "sms"])


async def test_a_question_is_answered(rig, world, visit):
    world.script(calls("ask_user", question="Which one?"), says("Thanks."))
    await rig.start(agent={"tools": ["ask_user"]})
    view, visitor = await rig.submit(), await visit()
    assert "Which one?" in await visitor.text("/")
    assert (await visitor.decide(view, "answer", result=" ")).status_code == 422
    assert (await visitor.decide(view, "answer", result="第二个")).is_success
    await rig.reaches("succeeded")
    assert "第二个" in world.prompts[-1]["messages"][-1]["content"]


async def test_the_inbox_approves_nothing_that_it_has_cut_short(rig, world, visit):
    arguments = {"note": "长" * 800, "cents": 1}
    world.script(calls("pay", **arguments))
    await rig.start(rig.tool("pay", "critical"))
    (request,), visitor = (await rig.submit()).requests, await visit()
    pages = await visitor.text("/"), await visitor.text("/request", task="t", id=request.request_id)
    shown = [(arguments["note"] in page, 'value="approve"' in page) for page in pages]
    assert shown == [(False, False), (True, True)]


async def test_an_unhealthy_fleet_shows_why_its_tasks_wait(rig, world, visit):
    world.script(calls("work"))
    world.tools["work"] = lambda _: web.Response(status=503)
    await rig.start(rig.tool("work", "read", retries=50, breaker=HAIR_TRIGGER))
    await rig.enqueue(["t"])
    visitor = await visit()

    async def shows(path, *texts):
        page = (await visitor.get(path)).text
        return all(text in page for text in texts)

    await until(lambda: shows("/task?task=t&lang=zh", "熔断中", "The breaker of work has opened"))
    await until(lambda: shows("/fleet?lang=en", "Unhealthy", 'class="badge status open"'))
    await rig.client().pause("agent", comment="<i>Repairs</i>")
    assert await shows("/fleet", "alice has paused agent", "&lt;i&gt;Repairs")

    assert (await visitor.post("/task", {"task": "t"}, undo="on")).is_success
    await rig.reaches("aborted")
    fork = await rig.client().fork("t")
    assert await shows("/task?task=t", f"alice forked this into {fork.task_id}")
    assert await shows(f"/task?task={fork.task_id}", "alice forked this from t")


async def test_a_key_that_cannot_read_prompts_in_the_api_cannot_in_the_console(rig, visit):
    keys = ["app-key-0123456789", {"key": "bridge", "scopes": ["read", "intervene"]}]
    tenants = {"acme": ACME | {"api_keys": keys}}
    await rig.start(agent={"instructions": "Trade secret."}, tenants=tenants)
    await rig.submit()
    for who, may in (("alice", True), ("bridge", False)):
        page = await (await visit(who)).text("/event", task="t", n=1)
        answer = await rig.request("GET", "/v1/tasks/t/prompts", who)
        assert ("Trade secret." in page, answer.is_success) == (may, may)


async def test_a_request_about_an_unknown_outcome_is_in_the_readers_language(rig, world, visit):
    world.script(calls("pay"), says("Done."))
    world.tools["pay"] = lambda _: web.Response(status=500)
    await rig.start(rig.tool("pay", timeout="100ms"))
    view, visitor = await rig.submit(), await visit()
    query = {"task": "t", "id": view.requests[0].request_id}
    assert 'value="retry" class="">Did not happen<' in await visitor.text("/request", **query)
    page = await visitor.text("/request", **query, lang="zh")
    assert ("pay 是否已发生" in page, "happen?" in page, "HTTP 500" in page) == (True, False, True)
    world.tools.clear()
    assert (await visitor.decide(view, "retry")).is_success
    assert "alice said that it did not happen" in await visitor.text("/task", task="t", lang="en")


async def test_a_prompt_that_computes_with_a_secret_is_withheld(rig, world, visit):
    agent = {"instructions": "Next is {{ context.crm.pin + 1 }}."}
    await rig.start(rig.tool("find", "read", sensitive=["pin"]), agent=agent)
    await rig.submit(context={"crm": {"pin": 4711}})
    assert "4712" in world.prompts[0]["messages"][0]["content"]
    page = await (await visit()).text("/event", task="t", n=1)
    assert ("cannot be rebuilt" in page, "4712" in page) == (True, False)
