"""Tests `handrail check`."""

import asyncio

import pytest
import redis
from yarl import URL

from handrail.config.changes import ToolChange
from handrail.dev.processes import free_port
from handrail.dev.servers import RedisServer
from support.rig import ACME
from support.world import calls

WORKFLOW = """
    from handrail import Ask, End, Next, State, Workflow

    class Order(State):
        item: str

    flow = Workflow("order", Order, version={version})
    flow.step("before", lambda order: Next())
    flow.step("ask", Ask("Sure?"))
    flow.step("after", lambda order: Next())
    flow.step("done", End("done"))
"""


@pytest.fixture
def check(rig, invoke):
    async def problems(*flags, amqp=rig.servers.amqp_url, redis=rig.servers.redis_url):
        where = ["--amqp-url", amqp, "--redis-url", redis, "--namespace", rig.namespace]
        result = await asyncio.to_thread(invoke, "check", "--json", *where, *flags)
        found = [f"{f['subject']}: {f['detail']}" for f in result.json["findings"] if not f["ok"]]
        assert result.code == bool(found) != result.json["ok"]
        return found

    return problems


async def test_a_valid_deployment_passes_and_no_tool_is_called(rig, world, check):
    rig.configure(rig.tool("pay", "critical", undo="refund"))
    assert await check() == []
    assert world.requests == []


async def test_all_problems_come_in_one_run_without_secrets(rig, check):
    dead = f"http://user:hunter2@127.0.0.1:{free_port()}"
    pay = rig.tool("pay", "critical", approval={"approvers": ["alise"]})
    pay["pay"]["undo"] = {"http": {"url": dead}}
    rig.configure(pay, model={"url": dead})
    wrong = {
        name: str(URL(url).with_password("hunter2"))
        for name, url in [("amqp", rig.servers.amqp_url), ("redis", rig.servers.redis_url)]
    }
    found = await check(**wrong)
    subjects = ["approvers of agent", "Redis", "RabbitMQ", "model default", "tool pay"]
    assert [problem.partition(":")[0] for problem in found] == subjects
    assert "hunter2" not in str(found)
    assert await check("--offline", **wrong) == found[:1]


async def test_a_broken_configuration_does_not_hide_the_servers(rig, check):
    rig.config.write_text("agents: {a: {model: none}, b: {tools: [none]}}")
    found = await check(amqp=f"amqp://127.0.0.1:{free_port()}/")
    assert [p.partition(":")[0] for p in found] == ["configuration", "configuration", "RabbitMQ"]


async def test_a_redis_that_may_lose_data_is_a_problem(rig, check, tmp_path):
    rig.configure()
    server = RedisServer(tmp_path / "redis")
    server.start()
    try:
        with redis.from_url(server.url) as client:
            client.config_set("appendonly", "no")
        (problem,) = await check(redis=server.url)
    finally:
        server.kill()
    assert "appendonly yes" in problem


@pytest.mark.parametrize(
    ("approval", "problem"),
    [
        ({"approvers": ["team", "requester"], "required": 3}, None),
        ({"required": 3}, None),
        ({"approvers": ["teem"]}, "did you mean 'team'?"),
        ({"escalate_to": ["dave"]}, "no tenant has an operator or group 'dave'"),
        ({"approvers": ["team", "alice"], "required": 3}, "more than 2"),
        ({"required": 4}, "more than 3"),
        ({"required": 2, "escalate_to": ["carol"]}, "more than 1"),
    ],
)
async def test_an_approval_that_nobody_could_give_is_a_problem(rig, check, approval, problem):
    tenants = {"acme": ACME | {"groups": {"team": ["alice", "bob"]}}}
    rig.configure(rig.tool("pay", "critical", approval=approval), tenants=tenants)
    assert [problem in found for found in await check("--offline")] == [True] * bool(problem)


ASKING = """
    from handrail import Ask, End, State, Workflow
    class Case(State):
        why: str = ""
    case = Workflow("case", Case)
    case.step("ask", Ask("Why?", answerers=["submitter", "alise"]), into="why")
    case.step("done", End("asked"))
"""


async def test_a_question_for_an_unknown_person_is_a_problem(rig, check):
    rig.configure(python=ASKING)
    (problem,) = await check("--offline")
    assert "did you mean 'alice'?" in problem


async def test_live_tasks_that_a_deploy_would_strand_are_listed(rig, world, check):
    hold, pay = rig.tool("hold", undo="release"), rig.tool("pay", "critical")
    await rig.start(hold | pay, python=WORKFLOW.format(version=1))
    await rig.submit(task_id="ended")
    world.script(calls("hold"), calls("pay"))
    await rig.submit(task_id="paying")
    await rig.submit({"item": "x"}, "order", task_id="asking")
    assert await check() == []

    models = {"other": {"kind": "openai", "url": world.url}}
    rig.configure(
        rig.tool("hold"), agent={"model": "other"}, models=models, python=WORKFLOW.format(version=2)
    )
    assert [problem.partition("without ")[2] for problem in await check()] == [
        "model default: acme:paying",
        "rule after of order version 1: acme:asking",
        "the undo of tool hold: acme:paying",
        "tool pay: acme:paying",
    ]

    rig.configure(hold | pay, python=WORKFLOW.format(version=1), tenants={"other": {}})
    assert await check() == [
        "live tasks: 2 would be stranded without tenant acme: acme:asking, acme:paying"
    ]


async def test_tasks_are_judged_with_the_tools_that_their_tenant_added(rig, world, check):
    async def store(tenant, settings):
        change = ToolChange(
            tool="ship",
            by=f"{tenant}/admin",
            at=0,
            settings=settings,
            agents=("agent",),
            tenant=tenant,
            scoped=True,
        )
        changes = rig.apps[0].overlay.changes
        await changes.add(change, await changes.count())
        await asyncio.gather(*(app.overlay.latest() for app in rig.apps))

    tenants = {"acme": ACME, "bank": {}}
    ship = rig.tool("ship", "critical", approval={"approvers": ["bob"]})["ship"]
    world.script(calls("ship"))
    await rig.start(tenants=tenants)
    await store("acme", ship)
    await rig.submit()
    assert await check() == []

    rig.configure(tenants=tenants | {"acme": {"operators": {"alice": {}}}})
    (problem,) = await check()
    assert "ship for tenant acme names the approver 'bob'" in problem

    stranded = "live tasks: 1 would be stranded without tool ship: acme:t"
    rig.configure(tenants=tenants, agents={"agent2": {"instructions": "Help."}})
    assert await check() == [
        "tool changes: the addition of ship for tenant acme would be set aside: "
        "the file has no agent 'agent'; did you mean 'agent2'?",
        stranded,
    ]

    rig.configure(tenants=tenants)
    await store("acme", None)
    await store("bank", ship)
    assert await check() == [stranded]
