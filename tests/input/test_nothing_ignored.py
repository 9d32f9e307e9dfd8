"""Tests that a field, query parameter or header that would have no effect is refused by name."""

import asyncio
import json
import sys
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from uuid import UUID

import pytest

from handrail.api.admin import BulkAbort
from handrail.api.messages import Answer, Intervention, Refusal, TaskMessage
from handrail.bus import decoding
from handrail.config import ConfigError
from handrail.contracts import generate
from handrail.intervention.amqp import _sent_between
from handrail.util.hashing import digest
from handrail.util.time import to_instant
from support.rig import ACME, KEYS
from support.world import calls, says

TASK = {"task_id": "t", "agent": "agent", "input": "Go."}
APPROVE = {"intervention_type": "confirm", "decision": "approve"}
MODIFY = {"intervention_type": "modify", "new_params": {"cents": 1}}
OVERRIDE = {"intervention_type": "override"}
ABORT = {"intervention_type": "abort"}
FAILED = {"status": "failed"}


def read(kind, body, ignored=()):
    return kind.read(json.dumps(body).encode(), ignored)


def refusal(kind, body, ignored=()):
    with pytest.raises(Refusal) as refused:
        read(kind, body, ignored)
    assert refused.value.reason == "invalid"
    return refused.value.detail


async def call(rig, service, method, path, who="alice", headers=None, **options):
    headers = {"Authorization": f"Bearer {KEYS[who]}", **(headers or {})}
    return await rig.http.request(method, rig.urls[service] + path, headers=headers, **options)


@pytest.mark.parametrize(
    ("kind", "body", "start", "hint"),
    [
        (TaskMessage, TASK | {"DryRnu": True}, "DryRnu:", "did you mean 'dry_run'"),
        (TaskMessage, TASK | {"start_time": 1e9}, "start_time:", "did you mean 'start_at'"),
        (TaskMessage, TASK | {"id": "same"}, "id:", "task_id"),
        (TaskMessage, TASK | {"options": {"dry_run": True}}, "options:", "under metadata"),
        (TaskMessage, TASK | {"undo": False}, "undo:", "unknown field"),
        (TaskMessage, {"agnet": "a", "input": "Go."}, "agnet:", "did you mean 'agent'"),
        (
            TaskMessage,
            TASK | {"context": [{"source": "crm", "data": 1, "date": 2}]},
            "context.0: date:",
            "did you mean 'data'",
        ),
        (Intervention, APPROVE | {"approved": False}, "approved:", "unknown field"),
        (Intervention, APPROVE | {"cents": 0}, "cents:", "unknown field"),
        (Intervention, APPROVE | {"request": "r"}, "request:", "did you mean 'request_id'"),
        (Intervention, ABORT | {"rollback": False}, "rollback:", "undo"),
        (Intervention, MODIFY | {"params": {"a": 1}}, "params:", "did you mean 'new_params'"),
        (Answer, {"answer": 1, "reqest_id": "r"}, "reqest_id:", "did you mean 'request_id'"),
        (BulkAbort, {"filter": FAILED | {"label": "a=b"}}, "filter: label:", "mean 'labels'"),
        (BulkAbort, {"filter": FAILED, "dry_run": False}, "dry_run:", "unknown field"),
    ],
)
def test_an_unknown_field_is_refused_with_the_nearest_valid_one(kind, body, start, hint):
    detail = refusal(kind, body)
    assert detail.startswith(start) and hint in detail, detail


def test_a_refusal_counts_the_unknown_fields_that_it_does_not_name():
    detail = refusal(TaskMessage, TASK | {f"field{n}": 1 for n in range(50_000)})
    assert detail.startswith("field0:") and "and 49997 more" in detail


@pytest.mark.parametrize(
    "unset",
    [None, "", [], {}, {"Name": "", "Tags": None}, "0001-01-01T00:00:00Z", str(UUID(int=0))],
)
def test_an_unknown_field_that_is_unset_is_no_fault(unset):
    fact = {"source": "crm", "data": 1}
    sent = TASK | {"extra": unset, "context": [fact | {"extra": unset}]}
    assert read(TaskMessage, sent) == read(TaskMessage, TASK | {"context": [fact]})


@pytest.mark.parametrize(
    ("kind", "body", "name", "value", "unset"),
    [
        *((Intervention, base, "undo", False, True) for base in (APPROVE, MODIFY, OVERRIDE)),
        *((Intervention, base, "next_step", "b", "") for base in (APPROVE, MODIFY, ABORT)),
        *((Intervention, base, "new_params", {"a": 1}, {}) for base in (APPROVE, OVERRIDE, ABORT)),
        (Intervention, ABORT, "target_step", "pay", ""),
        (Intervention, ABORT, "dry_run", True, False),
        (Intervention, ABORT, "priority", 9, 0),
        (BulkAbort, {"task_ids": ["t"]}, "cursor", 7, None),
    ],
)
def test_a_field_that_means_nothing_here_must_be_unset(kind, body, name, value, unset):
    assert refusal(kind, body | {name: value}).startswith(f"{name}:")
    assert read(kind, body | {name: unset}) == read(kind, body)


@pytest.mark.parametrize("place", ["labels", "metadata"])
def test_a_callers_own_data_cannot_pass_for_a_dry_run(place):
    for asks in ({"dry_run": True}, {"dryRun": "yes"}, {"X-Dry-Run": 1}):
        assert refusal(TaskMessage, TASK | {place: asks}).startswith(f"{place}.{next(iter(asks))}:")
        assert read(TaskMessage, TASK | {place: asks, "dry_run": True}).dry_run
    harmless = {"dry_run": "False", "after_dry_run": "t1"}
    assert getattr(read(TaskMessage, TASK | {place: harmless}), place) == harmless
    assert refusal(Intervention, ABORT | {"metadata": {"dry_run": True}}).startswith("metadata.")


async def test_dry_run_in_the_input_is_refused_unless_the_agent_has_such_a_parameter(rig):
    tools = rig.tool("deploy", parameters={"properties": {"dryRun": {"type": "boolean"}}})
    await rig.start(tools, agents={"agent": {}, "ops": {"tools": ["deploy"]}}, workers=0)
    task = TASK | {"input": {"text": "Go.", "dry_run": True}}
    refused = await rig.request("POST", "/v1/tasks", json=task)
    assert (refused.status_code, refused.json()["detail"][:14]) == (422, "input.dry_run:")
    for more in ({"dry_run": True}, {"task_id": "u", "agent": "ops"}):
        assert (await rig.request("POST", "/v1/tasks", json=task | more)).status_code == 202


async def test_a_dry_run_in_a_header_runs_nothing(rig):
    await rig.start(workers=0)
    broker = await rig.amqp()
    spellings = [{name: "true"} for name in ("Dry-Run", "X-Dry-Run", "dryRun", "dry_run")]
    for headers in (*spellings, {"Prefer": "respond-async, dry-run"}):
        response = await rig.request("POST", "/v1/tasks", json=TASK, headers=headers)
        reply = await broker.ask("tasks", TASK, headers=headers)
        assert (response.status_code, response.json()["detail"]) == (422, reply["error"]["detail"])
        assert next(iter(headers)) in reply["error"]["detail"]
    assert await rig.tasks() == []

    await rig.enqueue("t")
    abort, headers = ABORT | {"task_id": "t"}, {"Dry-Run": "1"}
    assert (await broker.ask("interventions", abort, headers=headers))["reason"] == "invalid"
    path = "/v1/tasks/t/interventions"
    response = await call(rig, "intervention", "POST", path, json=abort, headers=headers)
    assert (response.status_code, await rig.events("intervened")) == (422, [])


async def test_every_route_of_the_api_refuses_a_parameter_that_it_does_not_take(rig):
    await rig.start(workers=0)
    await rig.enqueue("t")
    tried = 0
    for path, item in json.loads(generate()["openapi.json"])["paths"].items():
        service = "intervention" if item.pop("servers", None) else "intake"
        for method, operation in item.items() if "/channels/" not in path else ():
            taken = {p["name"] for p in operation["parameters"] if p["in"] == "query"}
            for name in {"tool", "wait", "after", "limit", "cursor", "status"} - taken:
                url = f"{path.format(task_id='t')}?{name}=1"
                response = await call(rig, service, method, url)
                assert response.status_code == 422, (method, url)
                assert response.json()["detail"].startswith(f"{name}: unknown query parameter")
            tried += 1
    assert tried >= 20


async def test_a_query_must_mean_one_thing(rig):
    await rig.start(workers=0)
    await rig.enqueue("t", labels={"a": "1", "b": "2"})
    for query, complaint in {
        "stauts=failed": "did you mean 'status'",
        "status=failed&status=queued": "status: it is given twice",
        "needs_person": "needs_person: it needs a value",
        "simulate": "simulate: unknown",
        "dry-run=": "belongs in the body",
        "%FF%00=1": "unknown query parameter",
    }.items():
        response = await rig.request("GET", f"/v1/tasks?{query}")
        assert (response.status_code, complaint in response.json()["detail"]) == (422, True), query
    for query in ("tool=&status=", "status=queued&status=queued&status=", "label=a=1&label=b=2"):
        assert len((await rig.request("GET", f"/v1/tasks?{query}")).json()["tasks"]) == 1
    with pytest.raises(TypeError, match="did you mean 'labels'"):
        await rig.client().tasks(label="a=2")


async def test_an_operators_key_cannot_name_someone_else(rig, world):
    world.script(calls("pay"), says("Paid."))
    await rig.start(rig.tool("pay", "critical"))
    await rig.submit(requester="customer")
    verdict = await rig.client("bob").approve("t", approver_id="alice")
    assert (verdict.reason, verdict.detail[:12]) == ("not_entitled", "approver_id:")
    pause = await call(
        rig, "intervention", "POST", "/v1/pause", "bob", json={"approver_id": "alice"}
    )
    assert (pause.status_code, world.called) == (403, [])
    assert await rig.client("bob").approve("t", approver_id="bob")


async def test_a_tenant_has_only_its_own_list_of_fields_ignored(rig):
    tenants = {
        "acme": ACME | {"amqp_users": ["shop"], "ignore_fields": ["sent_by"]},
        "bank": {"api_keys": ["the-key-of-the-bank"], "amqp_users": ["bank"]},
    }
    await rig.start(tenants=tenants)
    extra = {"SentBy": "erp"}
    task = TASK | extra | {"context": [{"source": "crm", "data": 1} | extra]}
    for who, status in (("app", 202), ("the-key-of-the-bank", 422)):
        assert (await rig.request("POST", "/v1/tasks", who, json=task)).status_code == status
    for user, tenant, status in (("shop", "acme", "succeeded"), ("bank", "bank", "rejected")):
        reply = await (await rig.amqp(user)).ask("tasks", task | {"tenant": tenant})
        assert reply["status"] == status
    late = await call(rig, "intervention", "POST", "/v1/tasks/t/interventions", json=ABORT | extra)
    assert late.json()["reason"] == "finished"
    order = {"filter": FAILED | extra}
    assert (
        await call(rig, "intervention", "POST", "/v1/bulk/abort", json=order)
    ).status_code == 422


@pytest.mark.parametrize("name", ["dryRun", "is_dry_run", "undo", "agent_id", "Answer", "source"])
async def test_a_field_of_handrails_own_cannot_be_ignored(rig, name):
    with pytest.raises(ConfigError, match=f"'{name}' names a field of Handrail's own"):
        rig.configure(tenants={"acme": ACME | {"ignore_fields": [name]}})


async def test_metadata_comes_back_in_the_view_and_the_journal(rig, world):
    world.script(calls("ask_user", question="Which?"), calls("pay"), says("Paid."))
    await rig.start(rig.tool("pay", "critical"), agent={"tools": ["ask_user", "pay"]})
    command = ["-m", "handrail", "submit", "agent", "Go.", "--id", "t", "--metadata", '{"erp": 1}']
    where = ["--url", rig.urls["intake"], "--key", KEYS["app"]]
    assert (
        await (await asyncio.create_subprocess_exec(sys.executable, *command, *where)).wait() == 0
    )
    assert (await rig.at_rest()).metadata == {"erp": 1}
    assert await rig.client().answer("t", "Mine.", metadata={"erp": 2})
    await rig.at_rest()
    assert await rig.client().approve("t", metadata={"erp": 3})
    journalled = [event["message"]["metadata"] for event in await rig.events("intervened")]
    assert (journalled, "erp" in str(world.prompts)) == ([{"erp": 2}, {"erp": 3}], False)


async def test_a_resend_that_differs_only_in_metadata_does_nothing(rig, world):
    world.script(calls("pay", cents=1), calls("pay", cents=900), says("Paid."))
    await rig.start(rig.tool("pay", "critical", sensitive=["card"]))
    await rig.submit()
    for attempt in (1, 2):
        body = APPROVE | {"intervention_id": "i", "metadata": {"try": attempt, "card": "secret"}}
        response = await call(rig, "intervention", "POST", "/v1/tasks/t/interventions", json=body)
        assert response.json() == {"applied": True}
        assert (await rig.at_rest()).requests[0].arguments == {"cents": 900}
    (event,) = await rig.events("intervened")
    assert event["fingerprint"] == digest(APPROVE)  # Release 0.1.0 stored this fingerprint.
    assert event["message"]["metadata"] == {"try": 1, "card": "****"}


async def test_an_agents_call_has_no_next_step(rig, world):
    world.script(calls("pay"), says("Paid."))
    await rig.start(rig.tool("pay", "critical"))
    await rig.submit()
    verdict = await rig.client().override("t", next_step="ship")
    assert (verdict.reason, verdict.detail[:10]) == ("invalid", "next_step:")


def test_a_dry_run_is_found_among_unreadable_headers():
    table = b"\x01\xe9t\x01\x07dry_runt\x01"  # The first name is not UTF-8.
    _, headers = decoding._decode_table(len(table).to_bytes(4) + table)
    assert headers == {"dry_run": True}


@pytest.mark.parametrize(
    ("ahead", "earliest", "latest"),
    [(None, None, 0), (-60, -60_000, -59_001), (0, 0, 0), (0.2, -999, 0), (3600, None, 0)],
)
def test_only_a_usable_timestamp_says_how_long_a_message_has_waited(ahead, earliest, latest):
    now = datetime(2027, 1, 2, tzinfo=UTC)
    received = to_instant(now)
    delivery = SimpleNamespace(timestamp=None if ahead is None else now + timedelta(seconds=ahead))
    after, by = _sent_between(delivery, received)
    assert (after and after - received, by - received) == (earliest, latest)
    zero = SimpleNamespace(timestamp=datetime.fromtimestamp(0, UTC))
    assert _sent_between(zero, received) == (None, received)
