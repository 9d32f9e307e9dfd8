"""Tests who may give operators' commands, what the audit log records, and what erasure leaves."""

import re

import pytest

from handrail import HandrailError
from handrail.api.filters import TaskFilter
from handrail.intervention.admin import export
from handrail.intervention.admin.http import routes
from support.rig import ACME, KEYS
from support.waiting import until
from support.world import calls, says

BANK = {"operators": {"bob": {"api_key": "bank-key-0123456789"}}}


async def audit_log(client, **search):
    pages = [await client.audit(**search)]
    while pages[-1].next:
        pages.append(await client.audit(**search, cursor=pages[-1].next))
    return [line for page in pages for line in page.lines]


async def test_every_route_needs_an_operator(rig):
    await rig.start(workers=0)
    for route in routes(None):
        path = route.path.replace("{task_id:[^/]+}", "t").replace("{verb:resend|discard}", "resend")
        for key, status in ((KEYS["app"], 403), ("wrong", 401)):
            headers = {"Authorization": f"Bearer {key}"}
            url = rig.urls["intervention"] + path
            reply = await rig.http.request(route.method, url, headers=headers, content="{}")
            assert (path, reply.status_code) == (path, status)


async def test_a_key_that_may_not_read_learns_nothing_of_tasks(rig):
    keys = [KEYS["app"], {"key": "blind", "scopes": ["intervene"]}]
    await rig.start(tenants={"acme": ACME | {"api_keys": keys}})
    await rig.submit()
    blind, everything = rig.client("blind"), TaskFilter(agent="agent")
    for command, tasks in (
        (blind.fork, "t"),
        (blind.retry, everything),
        (blind.abort_all, everything),
    ):
        with pytest.raises(HandrailError, match="scope read"):
            await command(tasks)


@pytest.mark.parametrize(
    "order",
    [
        {},
        {"filter": {}},
        {"filter": {"agent": ""}},
        {"filter": {"state": "queued"}},
        {"task_ids": ["t"], "dry_run": True},
    ],
)
async def test_a_bulk_command_that_could_touch_more_than_was_meant_is_refused(rig, order):
    await rig.start(workers=0)
    headers = {"Authorization": f"Bearer {KEYS['alice']}"}
    url = f"{rig.urls['intervention']}/v1/bulk/abort"
    reply = await rig.http.post(url, headers=headers, json=order | {"confirm": True})
    assert reply.status_code == 422


async def test_an_empty_name_does_not_mean_the_whole_tenant(rig):
    await rig.start(workers=0)
    await rig.client().pause()
    with pytest.raises(HandrailError, match="agent"):
        await rig.client().resume("")


async def test_another_tenants_tasks_are_out_of_reach(rig):
    await rig.start(tenants={"acme": ACME, "bank": BANK})
    await rig.submit()
    bank = rig.client("bank-key-0123456789")
    for command in (bank.explain, bank.fork, bank.erase):
        with pytest.raises(HandrailError, match="there is no task"):
            await command("t")
    for command in (bank.retry, bank.abort_all):
        assert (await command("t", confirm=True)).outcomes[0].reason == "unknown_task"
        assert (await command(TaskFilter(agent="agent"), confirm=True)).outcomes == []
    await rig.client().pause()
    assert (await bank.pauses()).pauses == []
    assert [line["event"]["command"] for line in await audit_log(bank)] == ["export"]


async def test_the_audit_export_has_every_journal_and_command(rig, monkeypatch):
    monkeypatch.setattr(export, "TASKS_PER_PAGE", 2)
    monkeypatch.setattr(export, "COMMANDS_PER_PAGE", 2)
    await rig.start()
    for name in "abc":
        await rig.submit(task_id=name, labels={"shop": name})
    await rig.client("bob").pause(comment="drill")
    await rig.client("carol").resume()
    lines = await audit_log(rig.client())
    for name in "abc":
        own = [{"seq": n["seq"]} | n["event"] for n in lines if n["task_id"] == name]
        assert own == await rig.events(task_id=name)
    commands = [(n["event"]["by"], n["event"]["command"]) for n in lines if not n["task_id"]]
    assert commands == [("bob", "pause"), ("carol", "resume"), ("alice", "export")]
    assert {n["task_id"] for n in await audit_log(rig.client(), labels={"shop": "b"})} == {"b"}


async def test_erasing_leaves_no_data_and_no_way_to_run_the_task_again(rig, world):
    world.script(calls("look"), calls("pay"), says("Paid Zebedee."))
    world.tools["look"] = lambda _: {"name": "Zebedee"}
    tools = rig.tool("look", "read", cache={"fresh": "1h"}) | rig.tool("pay", "critical")
    await rig.start(tools, agent={"merge_within": "1h"})
    for name in ("t", "twin"):
        await rig.submit("Pay Zebedee.", task_id=name, labels={"customer": "Zebedee"})
    with pytest.raises(HandrailError, match="has not ended"):
        await rig.client().erase("t")
    assert await rig.client().approve("t")
    await rig.reaches("succeeded")

    async def nothing_is_left():
        return not await rig.leftovers()

    async def holders():
        read = {b"string": "GET", b"hash": "HGETALL", b"list": "LRANGE"}
        found = []
        for key in await rig.stored.keys("*"):
            verb = read.get(await rig.redis.type(key))
            value = verb and await rig.redis.execute_command(
                verb, key, *(0, -1) * (verb == "LRANGE")
            )
            found += [key] * ("Zebedee" in str([key, value]))
        return found

    await until(nothing_is_left)
    assert len(await holders()) == 4
    await rig.client().erase("twin", comment="on request")
    assert (await holders(), await rig.tasks()) == ([], [])
    for name in ("t", "twin"):
        with pytest.raises(HandrailError, match="was erased"):
            await rig.submit("Pay Zebedee.", task_id=name)
    erasure = (await audit_log(rig.client()))[0]
    assert (erasure["task_id"], erasure["event"]["by"]) == ("t", "alice")


async def test_context_under_a_sensitive_name_is_masked_wherever_it_is_shown(rig):
    await rig.start(rig.tool("pay", sensitive=["card", "pin"]))
    context = {"card": "4111111111111111", "pin": 987654}
    await rig.submit(context=context)
    facts = [{"source": source, "data": data} for source, data in context.items()]
    await (await rig.amqp()).ask("tasks", {"agent": "gone", "input": "Go.", "context": facts})
    client = rig.client()
    outlets = {
        "events": await rig.events(),
        "prompts": await client.prompts("t"),
        "audit": await audit_log(client),
        "rejected": (await client.rejected()).messages,
    }
    secrets = re.compile(r"\b(4111111111111111|987654)\b")
    assert [name for name, shown in outlets.items() if secrets.search(str(shown))] == []
    assert all("****1111" in str(shown) for shown in outlets.values())
