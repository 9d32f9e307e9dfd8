"""Tests that messages from Java, Go and .NET are understood, and ambiguous ones refused by name."""

import codecs
import json
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic.alias_generators import to_camel, to_pascal

import handrail
from handrail.api.messages import Answer, Intervention, Refusal, TaskMessage
from handrail.config.flows import workflow_flow
from handrail.config.program import Program
from support.fuzz import cases, damaged
from support.rig import ACME, KEYS
from support.waiting import until
from support.world import calls, says

TASK = {"agent": "agent", "input": "Go."}
ABORT = {"task_id": "t", "intervention_type": "abort"}
BASES = {TaskMessage: TASK, Intervention: ABORT, Answer: {"answer": "yes"}}
WHEN = datetime(2027, 1, 2, 10, 5, tzinfo=UTC)
BIG = 2**53 + 1
NO_GUID = "00000000-0000-0000-0000-000000000000"
TRACE = f"00-{'a' * 32}-{'b' * 16}-01"


def read(kind, more):
    """Parses a message with the extra fields in `more`, which is a dict or raw JSON members."""
    if isinstance(more, dict):
        return kind.read(json.dumps(BASES[kind] | more).encode())
    return kind.read(f"{json.dumps(BASES[kind])[:-1]}, {more}}}".encode())


@pytest.mark.parametrize(
    "time",
    [
        *("2027-01-02T10:05:00Z", "2027-01-02t10:05:00z", "2027-01-02 10:05:00-00:00"),
        *("2027-01-02T18:05:00.0000000+08:00", "2027-01-02T10:05:00.000000001Z"),
        *("2027-01-02T10:05Z", "2027-01-02T10:05:00.000+0000", "/Date(1798884300000+0800)/"),
        *("2027-01-02T18:05+08:00[Asia/Shanghai]", "/Date(1798884300000)/"),
        *(1798884300, 1798884300000, 1798884300.0, "1798884300000"),
    ],
)
def test_a_time_is_the_same_in_any_form(time):
    assert read(TaskMessage, {"startAt": time}).start_at == WHEN
    assert read(Answer, {"ExpiresAt": time}).expires_at == WHEN


@pytest.mark.parametrize(
    ("kind", "more", "field", "meant"),
    [
        *(
            (Intervention, {"expires_at": zero}, "expires_at", None)
            for zero in ("0001-01-01T00:00:00Z", "0001-01-01T00:00:00", 0, "", -62135596800000)
        ),
        (
            TaskMessage,
            {"start_at": "2027-01-02T23:59:60Z"},
            "start_at",
            WHEN.replace(hour=23, minute=59, second=59),
        ),
        *(
            (TaskMessage, {"conversation_id": no}, "conversation_id", None)
            for no in ("", 0, NO_GUID)
        ),
        (TaskMessage, {"task_id": BIG}, "task_id", str(BIG)),
        (TaskMessage, {"task_id": 42.0}, "task_id", "42"),
        (TaskMessage, {"task_id": "0"}, "task_id", "0"),
        *(
            (TaskMessage, {name: True}, "dry_run", True)
            for name in ("DryRun", "DRY-RUN", "dry run")
        ),
        (TaskMessage, {"dry_run": None, "dryRun": True}, "dry_run", True),
        (TaskMessage, '"dry_run": true, "dry_run": true, "DryRun": true', "dry_run", True),
        (
            TaskMessage,
            {"Labels": {"A": 1, "b": True, "c": None}},
            "labels",
            {"A": "1", "b": "true"},
        ),
        (TaskMessage, {"traceParent": TRACE}, "traceparent", TRACE),
        (TaskMessage, {"traceparent": TRACE.replace("a", "0")}, "traceparent", None),
        (TaskMessage, {"request_id": NO_GUID, "content": "", "started_at": None}, "start_at", None),
        (Intervention, {"task_id": "", "AgentId": 7}, "task_id", "7"),
        (Intervention, {"Undo": False, "dry_run": False}, "undo", False),
    ],
)
def test_each_form_of_a_field_is_read_as_its_value(kind, more, field, meant):
    assert getattr(read(kind, more), field) == meant


@pytest.mark.parametrize(
    ("kind", "more", "field"),
    [
        *(
            (TaskMessage, {"start_at": time}, "start_at")
            for time in (
                *("2027-01-02T10:05:00", "2027-01-02", "01/02/2027", [2027, 1, 2, 10, 5]),
                *(300, "20270102", 20270102100500, 1798884300000000, 2**63 - 1, 10**400, True),
            )
        ),
        *((TaskMessage, {"task_id": bad}, "task_id") for bad in (0, NO_GUID, float(BIG), False)),
        (TaskMessage, {"dry_run": ""}, "dry_run"),
        (TaskMessage, {"dry_run": False, "dryRun": True}, "dry_run"),
        (TaskMessage, '"dry_run": true, "dry_run": false', "dry_run"),
        (TaskMessage, r'"dry_run": true, "dry\u005frun": null', "dry_run"),
        (TaskMessage, {"expires_at": "2027-01-02T10:05:00Z"}, "expires_at"),
        (TaskMessage, {"labels": {"a=b": "c"}}, "labels"),
        (TaskMessage, {"labels": dict.fromkeys("abcdefghijklmnopq", "")}, "labels"),
        (Intervention, {"dryRun": True}, "dryRun"),
        (Intervention, {"agent_id": "other"}, "task_id"),
        (Intervention, {"intervention_type": 3}, "intervention_type"),
        (
            Intervention,
            {"intervention_type": "confirm", "decision": "answer"},
            "result",
        ),
        (Intervention, '"new_params": {"cents": 1, "cents": 900}', "cents"),
        (Answer, {"answer": None}, "answer"),
    ],
    ids=lambda value: str(getattr(value, "__name__", value))[:50],
)
def test_what_is_ambiguous_is_refused_by_name(kind, more, field):
    with pytest.raises(Refusal) as refusal:
        read(kind, more)
    assert refusal.value.reason == "invalid"
    assert refusal.value.detail.startswith(field)


def test_a_field_in_any_spelling_overrides_its_default():
    body = json.dumps(TASK | {"Requester": "bob"}).encode()
    assert TaskMessage.read(body, requester="alice").requester == "bob"


class Claim(handrail.State):
    order_id: str
    amount: float
    approved: bool = False


def test_the_input_of_a_workflow_may_be_spelt_as_the_message_is():
    workflow = handrail.Workflow("claim", Claim)
    workflow.step("end", handrail.End("done"))
    state_of = Program(workflow_flow(workflow, {}), workflow, None).first_state
    state = state_of({"OrderID": BIG, "amount": 1.5, "approved": None})
    assert state == {"order_id": str(BIG), "amount": 1.5, "approved": False}
    for more in ({"amount": "NaN"}, {"orderId": "b"}, {"Approved": True}):
        with pytest.raises(Refusal, match=f"input.*{next(iter(more))}"):
            state_of({"order_id": "a", "amount": 1} | more)


TIME = "2027-01-02T10:05:00Z"
WHOLE = {
    TaskMessage: TASK
    | {"context": [{"source": "crm", "data": 1}], "labels": {"a": "b"}, "start_at": TIME}
    | dict.fromkeys(("priority", "webhook", "traceparent", "metadata")),
    Intervention: ABORT | {"new_params": {}, "expires_at": TIME, "decision": None},
    Answer: {"answer": "yes", "expires_at": TIME, "metadata": {"a": "b"}},
}


@pytest.mark.parametrize("kind", WHOLE)
@cases(100)
@given(data=st.data())
def test_a_damaged_message_is_refused_or_means_the_same_when_sent_on(kind, data):
    try:
        message = kind.read(json.dumps(data.draw(damaged(WHOLE[kind]))).encode())
    except Refusal as refusal:
        assert refusal.reason == "invalid" and refusal.detail
    else:
        assert kind.read(message.model_dump_json().encode()) == message


def as_java(kind, fields):
    """Encodes as Jackson does: camelCase, nulls, enums in capitals, and an Instant as seconds."""
    whole = dict.fromkeys(kind.model_fields) | {"@class": "com.example.Message"} | fields
    whole |= {k: whole[k].upper() for k in ("decision", "intervention_type") if whole.get(k)}
    whole |= {"expires_at": 4102444800.123456789} if kind is not TaskMessage else {}
    return json.dumps({to_camel(key): value for key, value in whole.items()}).encode()


def as_go(kind, fields):
    """Encodes as Go does a struct with no tags, which keeps its zero values. `Undo` is a *bool."""
    zeros = dict.fromkeys(kind.model_fields, "") | {"dry_run": False, "undo": None}
    zeros |= dict.fromkeys(("start_at", "expires_at"), "0001-01-01T00:00:00Z") | {"priority": 0}
    zeros |= dict.fromkeys(("context", "labels", "metadata", "new_params", "result"))
    whole = {to_pascal(key).replace("Id", "ID"): value for key, value in (zeros | fields).items()}
    return json.dumps(whole).encode() + b"\n"


def as_dotnet(kind, fields):
    """Encodes as Newtonsoft does through a StreamWriter: PascalCase, a BOM and CRLF."""
    whole = dict.fromkeys(kind.model_fields) | {"intervention_id": NO_GUID} | fields
    whole |= {k: whole[k].title() for k in ("decision", "intervention_type") if whole.get(k)}
    whole |= dict.fromkeys(("start_at", "expires_at"), "0001-01-01T00:00:00")
    text = json.dumps({to_pascal(key): value for key, value in whole.items()}, indent=2)
    return codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode()


async def test_each_language_can_run_a_task_over_http_and_amqp(rig, world):
    world.script(calls("ask_user", question="Which?"), calls("pay"), says("Paid."))
    tenants = {"acme": ACME | {"ignore_fields": ["@class"]}}
    await rig.start(
        rig.tool("pay", "critical"), agent={"tools": ["ask_user", "pay"]}, tenants=tenants
    )
    broker = await rig.amqp()

    async def by_http(service, path, body):
        headers = {"Authorization": f"Bearer {KEYS['alice' if path else 'app']}"}
        url = f"{rig.urls[service]}/v1/tasks{path}"
        response = await rig.http.post(url, content=body, headers=headers)
        assert response.is_success, response.text

    for number, write in enumerate([as_java, as_go, as_dotnet] * 2):
        task_id, over_http = BIG + 2 * number, number < 3
        fact = {"Source": "crm", "Data": None}
        task = write(TaskMessage, TASK | {"task_id": task_id, "context": [fact]})
        if over_http:
            await by_http("intake", "", task)
        else:
            await broker.send("tasks", task, reply_to=None)
            await until(lambda: has_tasks(rig, number + 1))  # noqa: B023
        for decision in ("answer", "approve"):
            named = {"request_id": (await rig.at_rest(str(task_id))).requests[0].request_id}
            fields = named | {"task_id": task_id, "approver_id": "alice", "decision": decision}
            fields |= {"intervention_type": "confirm"}
            fields |= {"result": "Mine."} if decision == "answer" else {}
            if not over_http:
                verdict = await broker.ask("interventions", write(Intervention, fields))
                assert verdict == {"applied": True}
            elif decision == "answer":
                answer = write(Answer, named | {"answer": "Mine."})
                await by_http("intake", f"/{task_id}/answers", answer)
            else:
                body = write(Intervention, fields)
                await by_http("intervention", f"/{task_id}/interventions", body)
        assert (await rig.at_rest(str(task_id))).output == "Paid."
    assert [request.task_id for request in world.requests_to("pay")] == [
        str(BIG + 2 * n) for n in range(6)
    ]


async def has_tasks(rig, count):
    return len(await rig.tasks()) == count


async def test_a_dry_run_that_is_asked_for_wrongly_runs_nothing(rig):
    await rig.start(workers=0)
    in_url = await rig.request("POST", "/v1/tasks?dryRun=true", json=TASK)
    assert (in_url.status_code, "in the body" in in_url.text) == (422, True)
    reply = await (await rig.amqp()).ask("tasks", TASK | {"TaskId": 7, "dry_rnu": True})
    assert (reply["task_id"], reply["error"]["detail"][:8]) == ("7", "dry_rnu:")
    assert await rig.tasks() == []
