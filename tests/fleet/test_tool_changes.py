"""Tests that admins can change tools for the whole fleet, within what the file allows."""

import asyncio
import json

import pytest
from ruamel.yaml import YAML

from handrail.api.messages import Refusal
from handrail.config.changes import ToolChange
from handrail.engine import config_overlay
from handrail.engine.context import AppContext, ServiceSettings
from handrail.intervention.admin.tool_editing import ToolEdit, ToolEditor
from support.rig import ACME, KEYS
from support.waiting import until
from support.world import calls, says

DEV_KEY = "the-key-of-the-dev-stack"
AMOUNT = {"type": "object", "properties": {"cents": {"type": "integer", "maximum": 900}}}
PAY = {
    "parameters": AMOUNT,
    "approval": {"approvers": ["alice", "bob"]},
    "http": {"headers": {"Authorization": "Bearer ${PAY_KEY}"}},
    "allow": {"cents": ["1*", "2*"]},
    "sensitive": ["card"],
    "guard": "may_pay",
}


@pytest.fixture(autouse=True)
def surroundings(monkeypatch):
    monkeypatch.setattr(config_overlay, "POLL_INTERVAL_SECONDS", 0.05)
    monkeypatch.setenv("PAY_KEY", "hunter22")


class Desk:
    """Edits tools as the admin alice, through a replica of its own."""

    def __init__(self, rig):
        self.rig, self.open_url = rig, f"{rig.world.url}/tools/open"

    def setup(self, pay=PAY, shared=False, **tenants):
        admin = {"api_key": KEYS["alice"], "admin": {"urls": [self.open_url], "shared": shared}}
        acme = ACME | {"operators": ACME["operators"] | {"alice": admin}, "secrets": {"k": "xyzzy"}}
        look = self.rig.tool("look", "read", http=PAY["http"])
        return {"tools": self.rig.tool("pay", **pay) | look, "tenants": {"acme": acme, **tenants}}

    @property
    def tools(self):
        return self.app.project.of("acme").tools

    def editor(self, key=KEYS["alice"]):
        return ToolEditor(self.app, self.app.access.by_key(f"Bearer {key}"))

    async def entry(self, name):
        return next((t for t in (await self.editor().catalog()).tools if t.name == name), None)

    async def edit(self, name, settings, **fields):
        """Returns an edit that merges `settings` into the current ones. None removes a setting."""
        entry = await self.entry(name)
        definition = settings
        if isinstance(settings, dict):
            shown = YAML(typ="safe").load(entry.definition) if entry and entry.definition else {}
            definition = json.dumps({k: v for k, v in (shown | settings).items() if v is not None})
        revision = entry.revision if entry else ""
        return ToolEdit(name=name, definition=definition, revision=revision, **fields)

    async def save(self, name, settings, **fields):
        return await self.editor().save(await self.edit(name, settings, **fields))

    async def declare(self, **setup):
        await self.rig.reconfigure(**self.setup(**setup))
        await self.app.reload(self.rig.project)

    async def everyone_follows(self):
        wanted, apps = self.app.project.of("acme").tool_data, self.rig.apps
        await until(lambda: all(app.project.of("acme").tool_data == wanted for app in apps))


@pytest.fixture
async def desk(rig):
    desk, servers = Desk(rig), rig.servers
    rig.configure(**desk.setup())
    settings = ServiceSettings(servers.amqp_url, servers.redis_url, rig.namespace, 10_000, DEV_KEY)
    desk.app = AppContext(rig.project, settings)
    await desk.app.open()
    yield desk
    await desk.app.store.close()


async def test_an_added_tool_reaches_running_replicas_and_later_ones(rig, world, desk):
    world.script(calls("stock"), says("Done."))
    await rig.start(**desk.setup(), workers=0)
    new = {"http": {"url": f"{desk.open_url}/stock"}, "level": "read"}
    assert (await desk.save("stock", new, agents=["agent"])).saved
    await desk.everyone_follows()
    await rig.run("worker")
    assert ((await rig.submit()).status, world.called) == ("succeeded", ["open"])
    entry = await desk.entry("stock")
    assert (entry.origin, entry.agents, entry.history[0].by) == ("added", ["agent"], "acme/alice")

    unconfirmed = await desk.save("stock", None)
    assert (unconfirmed.saved, "running tasks" in unconfirmed.warnings[0]) == (False, True)
    assert (await desk.save("stock", None, confirm=True)).saved
    assert await desk.entry("stock") is None
    assert "had this name before" in (await desk.save("stock", new, agents=["agent"])).warnings[0]


async def test_a_change_keeps_the_files_credentials_unseen_and_a_new_url_gets_none(
    rig, world, desk
):
    world.script(calls("look"), says("Done."))
    await rig.start(**desk.setup())
    assert "hunter22" not in (await desk.editor().catalog()).model_dump_json()
    for n, change in enumerate([{"description": "New."}, {"http": {"url": desk.open_url}}, None]):
        assert (await desk.save("look", change, confirm=True)).saved
        await desk.app.overlay.latest()
        await asyncio.gather(*(app.overlay.latest() for app in rig.apps))
        await rig.submit(task_id=str(n))
    assert [(r.tool, r.http.headers.get("Authorization")) for r in world.requests] == [
        ("look", "Bearer hunter22"),
        ("open", None),
        ("look", "Bearer hunter22"),
    ]
    assert ["New." in json.dumps(prompt) for prompt in world.prompts[::2]] == [True, True, False]
    assert b"hunter22" not in b"".join(await rig.redis.lrange(rig.key("tool_changes"), 0, -1))


async def test_a_change_that_is_invalid_or_not_allowed_is_refused(rig, desk):
    url = desk.open_url
    looser = [
        {"approval": None},
        {"approval": {"approvers": []}},
        {"approval": {"approvers": ["alice", "carol"]}},
        {"approval": {"approvers": ["alice"], "escalate_to": ["carol"]}},
        {"approval": {"approvers": ["alice"], "buttons": {"approve": "Reject"}}},
        {"parameters": {"type": "object", "properties": {"cents": {"type": "integer"}}}},
        {"parameters": AMOUNT | {"properties": AMOUNT["properties"] | {"force": {}}}},
        {"parameters": AMOUNT | {"properties": {"cents": {"type": "integer", "maximum": 901}}}},
        {"allow": {"cents": ["*"]}},
        {"sensitive": None},
        {"guard": None},
        {"idempotent": True},
        {"on_unknown": "continue"},
        {"timeout": "1s"},
        {"http": {"url": url}},
        {"reconcile": {"http": {"url": url}}},
    ]
    cases = [("pay", change, f"{next(iter(change))}: this may be less safe") for change in looser]
    cases += [
        ("pay", {"level": "read", "approval": None}, "level: this may be less safe"),
        ("pay", {"undo": "as in the file"}, "the file has none"),
        ("pay", {"description": "${PAY_KEY}"}, "environment variables"),
        ("look", {"http": {"url": url, "headers": {"A": "${PAY_KEY}"}}}, "environment variables"),
        ("look", {"http": {"url": url, "body": ["{secrets.k}"]}}, "settings and secrets"),
        ("look", {"http": {"url": url, "headers": {"Host": "other"}}}, "only the file can set"),
        ("look", {"http": {"url": f"{url}/../pay"}}, "admin.urls"),
        ("look", {"http": {"url": f"{url}ing"}}, "admin.urls"),
        (
            "look",
            {"http": None, "mcp": {"server": {"command": ["true"]}, "tool": "x"}},
            "mcp: only",
        ),
        ("look", {"clean": "{{ result }}"}, "clean: only the file"),
        ("look", {"name": "pay"}, "name: only the file"),
        ("look", {"retires": 1}, "did you mean 'retries'"),
        ("look", {}, "nothing has changed"),
        ("look", None, "nothing has changed"),
        ("look", "level: [", "line"),
        ("look", "- read", "a mapping"),
        ("look", "", "a mapping"),
        ("new", f"http: {{url: '{url}'}}\napproval:", "blank"),
        ("new", {"http": {"url": url}, "undo": {"http": {"url": rig.world.url}}}, "undo: the url"),
        (
            "new",
            {"http": {"url": url}, "undo": {"mcp": {"server": {"command": ["true"]}, "tool": "x"}}},
            "anything but `http`",
        ),
        ("new", {"http": {"url": url}, "approval": {"via": "fax"}}, "no channel 'fax'"),
        ("read_result", {"http": {"url": url}}, "is changed there"),
    ]
    for name, change, fault in cases:
        review = await desk.save(name, change, agents=["agent"], confirm=True)
        assert not review.saved and fault in " ".join(review.problems), (change, review)
    assert not await rig.redis.exists(rig.key("tool_changes"))


async def test_loosening_a_change_needs_confirmation_and_is_recorded(rig, world, desk):
    world.script(calls("pay", cents=100), says("Done."))
    world.tools["may_pay"] = lambda _: True
    await rig.start(**desk.setup())
    cents = {"cents": {"type": "integer", "maximum": 900, "minimum": 1, "description": "Cents."}}
    stricter = {
        "level": "critical",
        "approval": {"approvers": ["bob"]},
        "parameters": {"type": "object", "properties": cents, "required": ["cents"]},
        "allow": {"cents": ["1*"]},
    }
    review = await desk.save("pay", stricter)
    assert (review.saved, review.warnings, set(review.changed)) == (True, [], set(stricter))
    await desk.everyone_follows()
    assert (await rig.submit()).requests[0].approvers == ["bob"]

    review = await desk.save("pay", None)
    assert (review.saved, {w.partition(":")[0] for w in review.warnings}) == (False, set(stricter))
    assert (await desk.save("pay", None, confirm=True)).saved
    entry = await desk.entry("pay")
    assert (entry.origin, entry.history[0].warnings) == ("file", review.warnings)


async def test_lowering_a_bound_is_audited_and_an_approver_must_exist(desk):
    cents = {"cents": {"type": "integer", "maximum": 500}}
    assert (await desk.save("pay", {"parameters": AMOUNT | {"properties": cents}})).saved
    review = await desk.save("look", {"level": "write", "approval": {"approvers": ["alise"]}})
    assert "did you mean 'alice'" in review.problems[0]
    (line,) = await desk.app.store.admin.read_audit_log("acme", 0, 10)
    assert (line["command"], line["by"], line["changed"]) == (
        "change_tool",
        "alice",
        ["parameters"],
    )


async def test_concurrent_edits_never_overwrite_each_other(desk):
    edits = [await desk.edit(name, {"retries": n}) for n, name in enumerate(["pay", "pay", "look"])]
    results = await asyncio.gather(*map(desk.editor().save, edits), return_exceptions=True)
    (lost,) = (result for result in results if isinstance(result, Refusal))
    assert (lost.reason, results[2].saved) == ("conflict", True)
    tools = desk.tools
    assert (tools["pay"].retries, tools["look"].retries) == (1 - results.index(lost), 2)


async def test_edits_of_the_file_still_apply_to_a_changed_tool(desk):
    await desk.save("pay", {"approval": {"approvers": ["bob"]}})
    stale = await desk.edit("pay", {"retries": 0})
    await desk.declare(pay=PAY | {"timeout": "1m"})
    pay = desk.tools["pay"]
    assert (pay.timeout, pay.approval.approvers) == ("1m", ["bob"])
    with pytest.raises(Refusal, match="has changed"):
        await desk.editor().save(stale)

    await desk.declare(pay=PAY | {"approval": {"approvers": ["carol"]}})
    assert desk.tools["pay"].approval.approvers == ["carol"]
    assert "less safe" in (await desk.entry("pay")).problem
    assert (await desk.save("pay", None)).saved
    assert (await desk.entry("pay")).problem is None


@pytest.mark.parametrize("beneath", [{}, {"on_unknown": "continue"}])
async def test_a_safeguard_that_is_set_aside_leaves_no_call_unapproved(desk, beneath):
    await desk.declare(pay={})
    assert (await desk.save("pay", {"level": "critical", "timeout": "1m"})).saved
    await desk.declare(pay={"timeout": "2m"} | beneath, bank={})
    assert desk.tools["pay"].level == "critical"
    assert "needs approval" in (await desk.entry("pay")).problem
    assert desk.app.project.of("bank").tools["pay"].level == "write"


async def test_who_may_change_what(rig, desk):
    for key in (KEYS["bob"], KEYS["app"]):
        with pytest.raises(Refusal, match="not_entitled"):
            desk.editor(key)
    assert (await desk.save("look", {"retries": 0})).saved
    await desk.declare(bank={})
    assert [desk.app.project.of(t).tools["look"].retries for t in ("acme", "bank")] == [0, 3]
    assert "admin.shared" in (await desk.save("pay", {"retries": 0})).problems[0]
    assert (await desk.save("look", None)).saved

    await desk.declare(bank={"tools": ["look"]})
    assert (await desk.save("pay", {"retries": 0})).saved
    await desk.declare(bank={}, shared=True)
    assert (await desk.save("look", {"retries": 1})).saved
    assert desk.app.project.of("bank").tools["look"].retries == 1
    anywhere = await desk.edit("new", {"http": {"url": rig.world.url}}, agents=["agent"])
    assert (await desk.editor(f"{DEV_KEY}.acme").save(anywhere)).saved


async def test_a_tenants_admin_can_tighten_a_shared_admins_change_but_not_undo_it(desk):
    await desk.declare(shared=True)
    assert (await desk.save("pay", {"level": "critical"})).saved
    await desk.declare(shared=False)
    assert "admin.shared" in (await desk.save("pay", None, confirm=True)).problems[0]
    assert "less safe" in (await desk.save("pay", {"level": "write"}, confirm=True)).problems[0]
    assert (await desk.save("pay", {"approval": {"approvers": ["bob"]}})).saved
    pay = desk.tools["pay"]
    assert (pay.level, pay.approval.approvers) == ("critical", ["bob"])


async def test_a_replica_follows_a_redis_that_was_restored_and_changed_again(rig, desk):
    await desk.save("look", {"retries": 0})
    await rig.redis.delete(rig.key("tool_changes"))
    for after, retries in enumerate([1, 2]):
        change = ToolChange(
            "pay", "acme/alice", 0, {"retries": retries}, tenant="acme", scoped=True
        )
        assert await desk.app.overlay.changes.add(change, after)
    await desk.app.overlay.latest()
    assert (desk.tools["look"].retries, desk.tools["pay"].retries) == (3, 2)
