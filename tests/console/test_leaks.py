"""Tests that no page or endpoint shows a sensitive value, however it reached the task."""

import json
import re

import pytest
from aiohttp import web

from handrail.core.masking import Mask
from support.rig import KEYS
from support.world import calls, says

SSN = "078-05-1120"
BODY = json.dumps({"error": "duplicate", "ssn": SSN})


async def leaks(rig, visitor, secret=r"078-05|05-1120"):
    """Returns the pages and endpoints that show the secret."""
    client, events = rig.client(), await rig.events()
    headers = {"Authorization": f"Bearer {KEYS['alice']}"}
    audit = await rig.http.get(f"{rig.urls['intervention']}/v1/audit", headers=headers)
    outlets = {
        "view": await client.get("t"),
        "list": await rig.tasks(),
        "events": events,
        "prompts": await client.prompts("t"),
        "explain": await client.explain("t"),
        "export": audit.raise_for_status().text,
        **{page: await visitor.text(page, task="t") for page in ("/", "/tasks", "/task")},
        **{n: await visitor.text("/event", task="t", n=n) for n in range(len(events))},
    }
    for request in outlets["view"].requests:
        outlets["request"] = await visitor.text("/request", task="t", id=request.request_id)
    if outlets["view"].final:
        stream = {"Accept": "text/event-stream"}
        outlets["stream"] = (await rig.request("GET", "/v1/tasks/t/events", headers=stream)).text
    return [name for name, shown in outlets.items() if re.search(secret, str(shown))]


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (409, BODY),
        (502, BODY),
        (502, json.dumps({"pad": "x" * 464, "ssn": SSN})),
        (200, json.dumps({"upstream": json.dumps({"body": BODY})})),
    ],
    ids=["refused", "unknown", "cut", "nested"],
)
async def test_a_value_that_only_a_reply_holds_is_masked(rig, world, visit, status, body):
    is_cut = len(body) > 490
    world.script(calls("pay", cents=950), says("Done." if is_cut else f"It is for {SSN}."))
    world.tools["pay"] = lambda _: web.Response(status=status, text=body)
    await rig.start(rig.tool("pay", sensitive=["ssn"], timeout="3s"))
    caller = await rig.amqp()
    news = await caller.subscribe("acme.#")
    await rig.submit()

    assert await leaks(rig, await visit()) == []
    assert "078-05" not in str(await caller.reply(news))
    journal = b"".join(await rig.redis.lrange(rig.key("journal:acme:t"), 0, -1))
    assert (b"078-05" in journal, SSN.encode() in journal) == (True, not is_cut)
    assert status == 502 or SSN in str(world.prompts[-1])


async def test_labels_and_metadata_are_masked_by_name_and_by_value(rig, world, visit):
    world.script(calls("pay", ssn=SSN, cents=950), says("Done."))
    await rig.start(rig.tool("pay", "critical", sensitive=["ssn", "pin"]))
    labels = {"customer": SSN, "PIN": "zq81", "region": "east"}
    task = {"agent": "agent", "task_id": "t", "input": "Go.", "labels": labels}
    await rig.request("POST", "/v1/tasks", json=task | {"metadata": {"of": [labels]}})
    view, visitor = await rig.at_rest(), await visit()

    shown = {"customer": "****", "PIN": "****", "region": "east"}
    assert (view.labels, view.metadata) == (shown, {"of": [shown]})
    assert await leaks(rig, visitor, "078-05|zq81") == []
    assert re.findall(r"label=(\w+)", await visitor.text("/tasks")) == ["region"]


async def test_the_next_page_of_a_cut_result_shows_no_half(rig, world, visit):
    world.script(calls("look"), calls("read_result", result="1.1", offset=200), says("Done."))
    world.tools["look"] = lambda _: {"pad": "x" * 180, "ssn": SSN}
    await rig.start(rig.tool("look", "read", sensitive=["ssn"], max_chars=200))
    await rig.submit()

    assert world.prompts[-1]["messages"][-1]["content"].count("05-1120") == 1
    assert await leaks(rig, await visit()) == []


PAYOUT = """
    from handrail import Ask, End, State, Workflow

    class Payout(State):
        tax_id: str
        pin: str = ""

    flow = Workflow("payout", Payout)
    flow.step("ask", Ask("Which PIN?"), into="pin")
    flow.step("pay", "pay", args={"ssn": "tax_id"})
    flow.step("done", End("paid"))
"""


async def test_an_input_and_an_answer_are_masked_before_a_tool_gets_them(rig, visit):
    parameters = {"type": "object", "properties": {"ssn": {}, "pin": {}}}
    pay = rig.tool("pay", sensitive=["ssn", "pin"], parameters=parameters)
    await rig.start(pay, python=PAYOUT)
    await rig.submit({"tax_id": SSN}, "payout")
    assert not await rig.client().answer("t", 98761234)
    assert await leaks(rig, await visit(), "078-05|98761234") == []


async def test_a_field_that_a_deploy_makes_sensitive_is_masked_in_earlier_tasks(rig, world, visit):
    world.script(calls("pay", ssn=SSN), says("Done."))
    await rig.start(rig.tool("pay", "critical"))
    assert (await rig.submit()).requests[0].arguments == {"ssn": SSN}
    await rig.reconfigure(rig.tool("pay", "critical", sensitive=["ssn"]))
    assert await leaks(rig, await visit()) == []


async def test_a_value_stays_known_after_its_error_is_settled(rig, world, visit):
    world.script(calls("pay"), says("Done."))
    world.tools["pay"] = lambda _: web.Response(status=502, text=BODY)
    await rig.start(rig.tool("pay", sensitive=["ssn"], timeout="3s"))
    await rig.submit(labels={"customer": SSN})
    assert await rig.client().confirm("t", "happened")
    await rig.reaches("succeeded")
    assert await leaks(rig, await visit()) == []


async def test_a_conversation_recalls_real_values_and_shows_none(rig, world, visit):
    world.script(calls("pay", ssn=SSN), says(f"Paid {SSN}."))
    await rig.start(rig.tool("pay", sensitive=["ssn"]))
    await rig.submit(f"Pay {SSN}.", task_id="first", conversation_id="c")
    world.model = lambda _: says("Yes.")
    await rig.submit("Done?", conversation_id="c")
    assert str(world.prompts[-1]).count(SSN) == 2
    assert await leaks(rig, await visit()) == []


PAGES = f"""
    from handrail import End, Next, State, Workflow, tool

    class Pages(State):
        n: int = 0
        row: dict = {{}}

    @tool(level="read", sensitive=["ssn"])
    async def page(n: int) -> dict:
        return {{"ssn": "{SSN}" if n == 5 else f"999-99-999{{n}}"}}

    async def more(state: Pages) -> Next:
        return Next("get" if state.n < 8 else "done").set(n=state.n + 1, row={{}})

    flow = Workflow("pages", Pages)
    flow.step("get", page, into="row", max_visits=9)
    flow.step("more", more, to=["get", "done"], max_visits=9)
    flow.step("done", End("read"))
"""


@pytest.mark.parametrize(("labels", "builds"), [({}, 0), ({"customer": SSN}, 1)])
async def test_a_long_task_is_read_for_its_mask_at_most_once(rig, monkeypatch, labels, builds):
    built, build = [], Mask.of
    monkeypatch.setattr(Mask, "of", lambda task: built.append(task) or build(task))
    await rig.start(python=PAGES)
    view = await rig.submit({}, "pages", labels=labels)
    assert (view.status, view.labels) == ("succeeded", dict.fromkeys(labels, "****"))
    assert len(built) == builds
