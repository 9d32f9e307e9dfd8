"""Tests intake's HTTP API, as a caller uses it."""

import asyncio
import codecs
import json

import pytest
from httpx_sse import aconnect_sse

import handrail
from handrail.util.json import MAX_PAYLOAD_BYTES
from support.rig import KEYS
from support.waiting import until
from support.world import calls, says

pytestmark = pytest.mark.usefixtures("no_leftovers")

TASK = {"task_id": "t", "agent": "agent", "input": "Go."}


@pytest.fixture
async def fleet(rig):
    await rig.start()


@pytest.fixture
async def release(rig, world):
    """Provides an event. Tasks are held in a tool call until it is set."""
    world.script(calls("work"), says("Done."))
    await rig.start(rig.tool("work"))
    release = world.hold("work")
    yield release
    release.set()


def post(rig, body, query="", **options):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    return rig.request("POST", f"/v1/tasks{query}", content=content, **options)


def problem(response):
    body = response.json()
    assert response.headers["Content-Type"].startswith("application/problem+json")
    assert (body["type"], body["status"]) == ("about:blank", response.status_code)
    assert body["title"] and body["detail"]
    return response.status_code, body["reason"]


def nested(depth):
    return b'{"agent": "agent", "input": ' + b'{"a":' * depth + b"1" + b"}" * depth + b"}"


async def test_every_route_needs_a_key(rig, fleet):
    await rig.submit()
    routes = ["POST ", "GET ", "GET /t", "GET /t/events", "POST /t/answers"]
    for method, path in (route.split(" ") for route in routes):
        for authorization in (
            "",
            "Bearer",
            "Bearer wrong",
            "Basic app-key-0123456789",
            b"Bearer \xff",
        ):
            headers = {"Authorization": authorization}
            response = await rig.request(method, f"/v1/tasks{path}", headers=headers, json=TASK)
            assert problem(response) == (401, "unauthorized")
            assert response.headers["WWW-Authenticate"] == "Bearer"


async def test_a_repeated_submission_returns_the_first_task(rig, world, fleet):
    task = TASK | {"input": {"a": 1, "b": 2}}
    responses = await asyncio.gather(*(post(rig, task) for _ in range(20)))
    assert {response.status_code for response in responses} == {202}
    first = await rig.at_rest()

    again = await post(rig, task | {"input": {"b": 2, "a": 1}, "note": None}, "?wait=30")
    assert (again.status_code, again.text) == (200, first.model_dump_json())
    assert len(world.prompts) == 1


async def test_other_content_under_a_known_id_is_a_conflict(rig, fleet):
    first = await rig.submit()
    context = [{"source": "crm", "data": 1}]
    for change in ({"input": "No."}, {"dry_run": True}, {"requester": "bob"}, {"context": context}):
        assert problem(await post(rig, TASK | change)) == (409, "conflict")
    assert await rig.tasks() == [first]


async def test_a_generated_id_repeats_only_with_its_idempotency_key(rig, fleet):
    keys = [None, None, b"k1", b"k1", b"k2", b"caf\xe9", b"caf\xe9"]
    ids = []
    for key in keys:
        headers = {"Idempotency-Key": key} if key else {}
        ids.append((await post(rig, TASK | {"task_id": None}, headers=headers)).json()["task_id"])
    assert [ids.index(made) for made in ids] == [0, 1, 2, 2, 4, 5, 5]
    await rig.all_succeed(5)


async def test_a_bad_task_is_refused_with_its_cause_and_not_stored(rig, fleet):
    for body, status, reason, hint in [
        (b"", 422, "invalid", "not JSON"),
        (b'{"agent": ', 422, "invalid", "not JSON"),
        (json.dumps(TASK).encode("utf-16"), 422, "invalid", "UTF-8"),
        (b'{"agent": "agent", "input": "\\ud800"}', 422, "invalid", "not JSON"),
        (b'{"agent": "agent", "input": {"n": NaN}}', 422, "invalid", "not JSON"),
        (nested(5000), 422, "invalid", "100 levels"),
        ([TASK], 422, "invalid", "object"),
        ({"input": "Go."}, 422, "invalid", "agent"),
        *((TASK | {"input": bad}, 422, "invalid", "input") for bad in (None, "", 5, [])),
        *(
            (TASK | {"task_id": bad}, 422, "invalid", "task_id")
            for bad in (0, "..", "a\nb", "x" * 201, 1.5, True)
        ),
        (TASK | {"agent": "agnet"}, 422, "unknown_agent", "did you mean 'agent'"),
        (TASK | {"tenant": "other"}, 403, "wrong_tenant", "other"),
    ]:
        response = await post(rig, body)
        assert problem(response) == (status, reason), body
        assert hint in response.json()["detail"]
    assert await rig.tasks() == []


async def test_a_body_that_is_not_in_its_encoding_is_the_callers_fault(rig, fleet):
    response = await post(rig, TASK, headers={"Content-Encoding": "gzip"})
    assert problem(response) == (422, "invalid")


async def test_a_task_may_fill_the_size_limit_but_not_pass_it(rig, fleet):
    room = MAX_PAYLOAD_BYTES - len(json.dumps(TASK | {"input": ""}))
    assert problem(await post(rig, TASK | {"input": "x" * (room + 1)})) == (413, "too_large")
    assert (await post(rig, TASK | {"input": "x" * room}, "?wait=30")).json()["output"] == "Done."


async def test_what_other_languages_send_is_understood(rig, world, fleet):
    data = {"big": 2**70, "none": None, "list": [], "text": "打印机\u0000🖨"}
    task = {"task_id": 42, "tenant": None, "context": None, "extra": [], "input": data}
    for body in (codecs.BOM_UTF8 + json.dumps(TASK | task).encode(), nested(50)):
        assert (await post(rig, body, "?wait=30")).json()["status"] == "succeeded"
    assert json.loads(world.prompts[0]["messages"][-1]["content"]) == data
    assert (await rig.events(task_id="42"))[0]["state"] == {"input": data}


async def test_odd_ids_name_their_own_tasks(rig, world, fleet):
    world.model = lambda body: says(body["messages"][-1]["content"])
    ids = ["a/b", "a%2Fb", "a/events", "../a", "acme:a", "{a}", " a b ", "工单-1", "a?b#c+", "*"]
    for task_id in ids:
        await rig.submit(f"<{task_id}>", task_id=task_id)
    for task_id in ids:
        view = await rig.client().get(task_id)
        assert (view.task_id, view.output) == (task_id, f"<{task_id}>")
        accepted, *_ = [event async for event in rig.client().watch(task_id)]
        assert accepted["task_id"] == task_id


async def test_a_bad_url_gets_a_problem_response(rig, fleet):
    for path in ("/v1/tasks/none", "/v1/tasks/none/events", "/v1/tasks/%FF?wait=30"):
        assert problem(await rig.request("GET", path)) == (404, "unknown_task")
    assert problem(await rig.request("GET", "/v2")) == (404, "not_found")
    response = await rig.request("DELETE", "/v1/tasks/t")
    assert problem(response) == (405, "method_not_allowed")
    assert "GET" in response.headers["Allow"]
    queries = ["wait=soon", "wait=-1", "wait=nan", "status=done", "limit=0", "cursor=" + "9" * 400]
    for query in queries:
        response = await rig.request("GET", f"/v1/tasks?{query}")
        assert problem(response) == (422, "invalid")
        assert response.json()["detail"].startswith(query.partition("=")[0])


async def test_wait_ends_at_its_deadline_or_with_the_task(rig, world, release):
    assert (await post(rig, TASK, "?wait=0.05")).status_code == 202
    await until(lambda: world.requests)
    assert (await rig.client().get("t", wait=0.05)).status == "running"

    waiting = asyncio.gather(post(rig, TASK, "?wait=30"), rig.request("GET", "/v1/tasks/t?wait=30"))
    release.set()
    assert [(r.status_code, r.json()["output"]) for r in await waiting] == [(200, "Done.")] * 2


async def test_a_stopping_intake_answers_those_who_wait(rig, world, release):
    waiting = asyncio.create_task(post(rig, TASK, "?wait=3600"))
    await until(lambda: world.requests)
    await rig.intake.stop()
    assert (await waiting).status_code == 202


async def test_pages_are_newest_first_and_unmoved_by_new_tasks(rig, fleet):
    client = rig.client()
    for number in range(4):
        await rig.submit(task_id=str(number))
    await rig.workers[0].stop()

    first = await client.tasks(limit=2)
    await client.submit("agent", "Go.", task_id="late")
    second = await client.tasks(limit=2, cursor=first.next)
    assert [view.task_id for view in first.tasks + second.tasks] == ["3", "2", "1", "0"]
    assert second.next is None
    counts = [len(await rig.tasks(status)) for status in ("queued", "succeeded", "running")]
    assert counts == [1, 4, 0]


async def test_events_stream_live_and_resume(rig, world, release):
    async def stream(**headers):
        url = f"{rig.urls['intake']}/v1/tasks/t/events"
        headers["Authorization"] = f"Bearer {KEYS['app']}"
        async with aconnect_sse(rig.http, "GET", url, headers=headers) as source:
            async for frame in source.aiter_sse():
                if frame.data:
                    assert int(frame.id) == frame.json()["seq"]
                    yield frame.json()

    await post(rig, TASK)
    live = []
    async for event in stream():
        live.append(event)
        if event["type"] == "call_started":
            release.set()

    assert live == await rig.events()
    assert [event["seq"] for event in live] == list(range(1, len(live) + 1))
    assert (live[0]["type"], live[-1]["type"]) == ("task_accepted", "task_finished")
    assert [event async for event in stream(**{"Last-Event-ID": "2"})] == live[2:]
    assert (await rig.request("GET", "/v1/tasks/t/events?after=2")).json() == live[2:]


async def test_every_service_shows_health_and_metrics_without_a_key(rig, fleet):
    samples = [
        (rig.intake, 'handrail_submissions_total{result="accepted"}'),
        (rig.workers[0], 'handrail_tasks_finished_total{status="succeeded"}'),
    ]
    before = [await rig.metric(*sample) for sample in samples]
    await rig.submit()
    await rig.all_succeed(1)
    assert [await rig.metric(*sample) - 1 for sample in samples] == before
    for replica in (rig.intake, rig.intervention, *rig.workers):
        for path in ("healthz", "readyz", "metrics"):
            assert (await rig.http.get(f"{replica.url}/{path}")).status_code == 200


async def test_identical_tasks_within_the_window_are_one(rig, world):
    await rig.start(agent={"merge_within": "1h"})
    views = await asyncio.gather(*(rig.submit(task_id=name) for name in "abc"))
    assert views == [views[0]] * 3 == [await rig.client().get(name) for name in "abc"]
    assert await rig.events(task_id="a") == await rig.events(task_id="c")
    for name in "abc":
        assert problem(await post(rig, TASK | {"task_id": name, "input": "No."}))[0] == 409
    assert (await rig.submit("Other.", task_id="d")).task_id == "d"
    assert len(world.prompts) == 2


async def test_an_identical_task_after_the_window_is_new(rig):
    await rig.start(agent={"merge_within": "50ms"})
    await rig.submit(task_id="a")

    async def a_twin_is_new():
        return (await rig.submit(task_id=None)).task_id != "a"

    await until(a_twin_is_new)
    await rig.all_succeed(2)


async def test_the_blocking_client(rig, fleet):
    def use():
        with handrail.Client(rig.urls["intake"], KEYS["app"]) as client:
            view = client.submit("agent", "Go.", wait=30)
            assert view.output == "Done."
            assert client.tasks().tasks == [client.get(view.task_id)] == [view]
            assert list(client.watch(view.task_id)) == client.events(view.task_id)
            with pytest.raises(handrail.HandrailError) as refused:
                client.submit("agent", "No.", task_id=view.task_id)
            return refused.value

    error = await asyncio.to_thread(use)
    assert (error.status, error.reason) == (409, "conflict")
