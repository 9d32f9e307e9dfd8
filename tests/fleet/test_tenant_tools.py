"""Tests that a tool which is added in the console belongs only to its tenant."""

import asyncio
import json

import pytest
from aiohttp import web

from handrail.client.clients import HandrailError
from handrail.intervention.admin.tool_editing import ToolEdit, ToolEditor
from support.rig import KEYS
from support.waiting import until
from support.world import calls, says

ADMINS = {"acme": ("alice", KEYS["alice"]), "bank": ("zelda", "the-key-of-zelda-at-the-bank")}
APPS = {"acme": KEYS["app"], "bank": "the-key-of-the-banks-app"}


class Admin:
    """Acts as one tenant's admin. `save` returns once every replica has applied the change."""

    def __init__(self, rig, tenant):
        self.rig, self.tenant, self.key = rig, tenant, ADMINS[tenant][1]
        self.client = rig.client(self.key)

    @property
    def editor(self):
        app = self.rig.apps[0]
        return ToolEditor(app, app.access.by_key(f"Bearer {self.key}"))

    async def entry(self, name):
        return next((t for t in (await self.editor.catalog()).tools if t.name == name), None)

    def own(self, level="critical", **settings):
        """Returns a definition that has this tenant's endpoint and key."""
        http = {"headers": {"Authorization": f"Bearer key-of-{self.tenant}"}}
        return self.rig.tool(self.tenant, level, http=http, **settings)[self.tenant]

    async def save(self, name, settings, agents=("agent",)):
        entry = await self.entry(name)
        edit = ToolEdit(
            name=name,
            definition=settings and json.dumps(settings),
            agents=agents,
            revision=entry.revision if entry else "",
            confirm=True,
        )
        review = await self.editor.save(edit)
        await asyncio.gather(*(app.overlay.latest() for app in self.rig.apps))
        return review

    async def submit(self, task_id="t", agent="agent"):
        app = self.rig.client(APPS[self.tenant])
        return await app.submit(agent, "Go.", task_id=task_id, wait=30)

    async def approve(self, task_id="t"):
        await self.client.approve(task_id)

    async def waits_for(self, task_id="t"):
        async def reason():
            view = await self.client.get(task_id)
            assert not view.final, view
            return view.waiting_for and view.waiting_for.reason

        return await until(reason)

    async def ends(self, task_id="t"):
        async def status():
            view = await self.client.get(task_id)
            return view.final and view.status

        return await until(status)


def tenants(rig, shared=False, **rules):
    grant = {"urls": [f"{rig.world.url}/tools"], "shared": shared}
    return {
        tenant: {"api_keys": [APPS[tenant]], "operators": {who: {"api_key": key, "admin": grant}}}
        | rules.get(tenant, {})
        for tenant, (who, key) in ADMINS.items()
    }


def apart(rig, acme_agent="returns", bank_agent="loans"):
    """Returns a configuration in which the tenants share no agent, tool or channel."""
    bot = {"url": rig.world.url, "secret": "whsec_" + "A" * 32}
    return {
        "tools": rig.tool("refund") | rig.tool("lend"),
        "agents": {
            acme_agent: {"instructions": "Help.", "tools": ["refund"]},
            bank_agent: {"instructions": "Help.", "tools": ["lend"]},
        },
        "channels": {"acme_bot": {"kind": "webhook", "endpoints": {"acme": bot}}},
        "tenants": tenants(rig, acme={"agents": [acme_agent]}, bank={"agents": [bank_agent]}),
    }


def reached(world):
    return [(r.tool, r.http.headers.get("Authorization")) for r in world.requests]


@pytest.fixture
def acme(rig):
    return Admin(rig, "acme")


@pytest.fixture
def bank(rig):
    return Admin(rig, "bank")


@pytest.mark.parametrize("shared", [False, True])
async def test_two_tenants_each_have_a_tool_of_one_name(rig, world, acme, bank, shared):
    world.script(calls("ship"), says("Done."))
    await rig.start(tenants=tenants(rig, shared))
    assert (await acme.save("ship", acme.own("write"))).saved
    assert (await acme.save("track", acme.own("read"))).saved
    review = await bank.save("ship", bank.own("write"))
    assert (review.saved, review.warnings) == (True, [])

    assert [(await admin.submit()).status for admin in (acme, bank)] == ["succeeded"] * 2
    assert reached(world) == [("acme", "Bearer key-of-acme"), ("bank", "Bearer key-of-bank")]
    assert ["track" in json.dumps(prompt) for prompt in world.prompts] == [True, True, False, False]
    seen = await bank.editor.catalog()
    assert [(tool.name, len(tool.history)) for tool in seen.tools] == [("ship", 1)]
    assert "acme" not in seen.model_dump_json()


async def test_a_waiting_task_never_calls_another_tenants_tool(rig, world, acme, bank):
    world.script(calls("ship"), says("Done."))
    await rig.start(tenants=tenants(rig))
    await acme.save("ship", acme.own())
    assert (await acme.submit()).requests
    assert (await acme.save("ship", None)).saved
    review = await bank.save("ship", bank.own())
    assert (review.saved, review.warnings) == (True, [])

    await acme.approve()
    assert "tool ship" in await acme.waits_for()
    assert world.requests == []

    await acme.save("ship", acme.own())
    assert await acme.ends() == "succeeded"
    assert reached(world) == [("acme", "Bearer key-of-acme")]


async def test_the_name_of_a_tool_that_only_others_have_in_the_file_is_free(rig, world, acme, bank):
    world.script(calls("refund"), says("Done."))
    await rig.start(**apart(rig))
    review = await bank.save("refund", bank.own("write"), ["loans"])
    assert (review.saved, review.warnings) == (True, [])

    await acme.submit(agent="returns")
    await bank.submit(agent="loans")
    assert world.called == ["refund", "bank"]
    assert (await bank.save("refund", None)).warnings == [
        "running tasks that call it will wait until it is back, or they are aborted"
    ]
    assert await bank.entry("refund") is None


async def test_no_hint_or_problem_names_anything_of_another_tenant(rig, acme, bank):
    await rig.start(**apart(rig), workers=0)
    assert (await acme.save("parcel", acme.own(approval={"via": "acme_bot"}), ["returns"])).saved
    assert (await bank.save("score", bank.own(), ["loans"])).saved
    await rig.reconfigure(**apart(rig, "loans2", "credit"))

    seen = await bank.editor.catalog()
    assert [(tool.name, tool.problem) for tool in seen.tools] == [
        ("lend", None),
        ("score", "the file has no agent 'loans'; the choices are credit"),
    ]
    assert seen.agents == ["credit"]

    async def refusal(guess, settings, agents):
        (fault,) = (await bank.save("new", bank.own(**settings), agents)).problems
        return fault.replace(guess, "?")

    # Another tenant's name must get the same error as a name that nobody has.
    for agent in ("loans2", "loans3"):
        fault = await refusal(agent, {}, [agent])
        assert fault == "the file has no agent '?'; the choices are credit"
    for channel in ("acme_bot", "acme_bat"):
        fault = await refusal(channel, {"approval": {"via": channel}}, ["credit"])
        assert fault == "approval.via: there is no channel '?'; there are none"
    for person in ("alice", "alise"):
        fault = await refusal(person, {"approval": {"approvers": [person]}}, ["credit"])
        assert fault == "approval: there is no operator or group '?'; the choices are zelda"
    assert (await bank.save("parcel", bank.own(), ["credit"])).saved


async def test_a_tool_that_moves_to_another_tenant_leaves_its_changes_behind(rig, acme, bank):
    def giving(tenant):
        rules = {name: {"tools": ["look"] * (name == tenant)} for name in ADMINS}
        return {"tools": rig.tool("look", "read"), "tenants": tenants(rig, **rules)}

    await rig.start(**giving("acme"), workers=0)
    assert (await acme.save("look", acme.own("read"))).saved
    await rig.reconfigure(**giving("bank"))

    entry = await bank.entry("look")
    assert (entry.origin, entry.problem, entry.history) == ("file", None, [])
    assert "acme" not in entry.definition
    assert rig.apps[0].project.of("bank").tools["look"].url.endswith("/look")


async def test_tools_of_one_name_share_no_cache_and_no_breaker(rig, world, acme, bank):
    world.script(calls("stock"), says("Done."))
    settings = {"cache": {"fresh": "1h"}, "retries": 0, "breaker": {"above": 0, "pause": "1h"}}
    await rig.start(tenants=tenants(rig))
    for admin in (acme, bank):
        await admin.save("stock", admin.own("read", **settings))

    world.tools["acme"] = lambda _: web.Response(status=503)
    await acme.submit()
    assert [breaker.state for breaker in (await acme.client.overview()).breakers] == ["open"]
    assert (await bank.submit()).status == "succeeded"
    assert (await bank.client.overview()).breakers == []

    await rig.client(APPS["acme"]).submit("agent", "Go.", task_id="again")
    assert "breaker is open" in await acme.waits_for("again")  # It got nothing from the cache.
    assert world.called == ["acme", "bank"]


async def test_saves_of_different_tenants_do_not_make_each_other_start_again(rig, acme, bank):
    await rig.start(tenants=tenants(rig), workers=0)
    reviews = await asyncio.gather(acme.save("ship", acme.own()), bank.save("ship", bank.own()))
    assert [review.saved for review in reviews] == [True, True]
    admin_store = rig.apps[0].store.admin
    assert [len(await admin_store.read_audit_log(tenant, 0, 10)) for tenant in ADMINS] == [1, 1]


async def test_changes_that_the_first_release_stored_hold_for_their_tenant(rig, world, acme, bank):
    def stored(tool, by, settings, **rest):
        return json.dumps({"tool": tool, "by": by, "at": 1, "settings": settings, **rest})

    added = {"agents": ["agent"]}
    await rig.redis.rpush(
        rig.key("tool_changes"),
        stored("ship", "acme/alice", acme.own(), tenant="acme", **added),
        stored("ship", "acme/alice", None),
        stored("ship", "bank/zelda", bank.own(), tenant="bank", **added),
        stored("ship", "acme/developer", bank.own("write"), **added),
        stored("track", "acme/developer", acme.own("read"), **added),
        stored("pay", "acme/alice", {"retries": 1}, tenant="acme"),
        stored("pay", "acme/developer", {"retries": 2}),
    )
    world.script(calls("ship"), says("Done."))
    await rig.start(rig.tool("pay"), tenants=tenants(rig))

    assert ((await bank.submit()).status, world.called) == ("succeeded", ["bank"])
    assert [past.by for past in (await bank.entry("ship")).history] == [None, "bank/zelda"]
    ours, theirs = (rig.apps[0].project.of(tenant).tools for tenant in ADMINS)
    assert (sorted(ours), sorted(theirs)) == (["pay", "track"], ["pay", "ship"])
    assert ours["pay"].retries == theirs["pay"].retries == 2
    assert (await bank.save("ship", None)).saved
    assert await bank.entry("ship") is None


@pytest.mark.parametrize("is_removed", [False, True])
async def test_a_task_never_calls_the_files_tool_in_place_of_an_added_one(
    rig, world, acme, is_removed
):
    world.script(calls("ship"), says("Done."))
    await rig.start(tenants=tenants(rig))
    await acme.save("ship", acme.own())
    await acme.submit()
    if is_removed:
        await acme.save("ship", None)
    await rig.reconfigure(rig.tool("ship", "critical"), tenants=tenants(rig))

    await acme.approve()
    assert "tool ship as added in the console" in await acme.waits_for()
    assert world.requests == []
    await acme.submit("new")
    await acme.approve("new")
    assert (await acme.ends("new"), world.called) == ("succeeded", ["ship"])


async def test_a_task_never_calls_an_added_tool_in_place_of_the_files(rig, world, acme):
    world.script(calls("ship"), says("Done."))
    await rig.start(rig.tool("ship", "critical"), tenants=tenants(rig))
    await acme.submit()
    await rig.reconfigure(tenants=tenants(rig))
    assert (await acme.save("ship", acme.own())).saved

    await acme.approve()
    assert "tool ship as declared before" in await acme.waits_for()
    assert world.requests == []


async def test_tasks_go_on_when_an_added_tool_moves_into_the_file_as_it_is(rig, world, acme):
    world.script(calls("ship"), says("Done."))
    await rig.start(tenants=tenants(rig))
    await acme.save("ship", acme.own())
    await acme.submit()
    await rig.reconfigure({"ship": acme.own()}, tenants=tenants(rig))

    await acme.approve()
    assert (await acme.ends(), world.called) == ("succeeded", ["acme"])


async def test_a_task_of_the_first_release_still_calls_its_added_tool(rig, world, acme):
    # That release stored an added tool in the flow snapshot just like one from the file.
    world.script(calls("ship"), says("Done."))
    await rig.start({"ship": acme.own()}, tenants=tenants(rig))
    await acme.submit()
    await rig.reconfigure(tenants=tenants(rig))
    stored = {"tool": "ship", "by": "acme/alice", "at": 1, "settings": acme.own()}
    await rig.redis.rpush(rig.key("tool_changes"), json.dumps(stored | {"agents": ["agent"]}))

    await acme.approve()
    assert (await acme.ends(), world.called) == ("succeeded", ["acme"])


async def test_a_fork_does_not_carry_an_added_tools_call_over_to_the_files(rig, world, acme):
    world.script(calls("ship"), says("Done."))
    await rig.start(tenants=tenants(rig))
    await acme.save("ship", acme.own("write"))
    await acme.submit()
    await rig.reconfigure(rig.tool("ship"), tenants=tenants(rig))

    with pytest.raises(HandrailError, match="no longer has ship"):
        await acme.client.fork("t", dry_run=True)


async def test_rejected_messages_mask_the_sensitive_fields_of_added_tools(rig, acme):
    await rig.start(tenants={"acme": tenants(rig)["acme"]}, workers=0)
    await acme.save("ship", acme.own(sensitive=["ssn"]))
    await (await rig.amqp()).ask("tasks", {"agent": "none", "input": {"ssn": "078-05-1120"}})

    async def rejected():
        return (await acme.client.rejected()).messages

    (message,) = await until(rejected)
    assert "ssn" in str(message.body) and "078-05-1120" not in str(message.body)
