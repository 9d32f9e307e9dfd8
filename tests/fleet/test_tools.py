"""Tests what a tool is sent, and how each kind of reply is interpreted."""

import asyncio
import itertools

import pytest
from aiohttp import web

from handrail.dev.processes import free_port
from handrail.util.json import MAX_PAYLOAD_BYTES
from support.waiting import until
from support.world import both, calls, says

pytestmark = pytest.mark.usefixtures("no_leftovers")

OUTCOMES = ("call_succeeded", "call_failed", "call_unknown")

PYTHON = """
    import asyncio, datetime, sys, threading
    import handrail, pydantic

    seen = []
    meeting = threading.Barrier(3)

    class Address(pydantic.BaseModel):
        city: str

    @handrail.tool
    async def ship(ctx: handrail.Context, to: Address, on: datetime.date, boxes: int = 1):
        seen.append((ctx, to, on, boxes))
        return {"to": to, "on": on}

    @handrail.tool(level="read")
    def meet(name: str):
        meeting.wait(10)
        return name

    @handrail.tool
    def busy(ctx: handrail.Context):
        seen.append(ctx)
        if ctx.attempt == 1:
            raise handrail.TryAgain("busy")

    def act(code: str):
        return eval(code)

    def throw(error):
        raise error

    read = handrail.tool(act, name="read", level="read")
    write = handrail.tool(act, name="write")
    hasty = handrail.tool(act, name="hasty", timeout="100ms")
"""


@pytest.fixture
async def python(rig):
    tools = ["ship", "meet", "busy", "read", "write", "hasty"]
    await rig.start(python=PYTHON, agent={"tools": tools})
    return rig.module


def told(world):
    return [m["content"] for m in world.prompts[-1]["messages"] if m["role"] == "tool"]


async def first_outcome(rig, world, call, task_id="t"):
    """Returns the kind of outcome of the call's first attempt, and its result or error."""
    world.script(call, says("Done."))
    await rig.client().submit("agent", "Go.", task_id=task_id)
    event = (await until(lambda: rig.events(*OUTCOMES, task_id=task_id)))[0]
    kind = "retryable" if event.get("retryable") else event["type"].removeprefix("call_")
    return kind, event.get("error") or event.get("result_lost") or event.get("result")


def in_turn(*replies):
    """Returns a handler that gives these replies in order, and then repeats the last."""
    supply = itertools.chain(replies, itertools.repeat(replies[-1]))
    return lambda request: next(supply)(request)


def status(code, **headers):
    return lambda _: web.Response(status=code, text="Because.", headers=headers)


def ok(_):
    return {"ok": True}


def drop(request):
    request.drop()


async def test_a_function_gets_typed_arguments_and_its_context(rig, world, python):
    world.script(calls("ship", to={"city": "北京"}, on="2027-01-02"), says("Done."))
    await rig.submit(requester="bob", context={"crm": {"tier": 1}})

    ((ctx, to, on, boxes),) = python.seen
    assert (to, on, boxes) == (python.Address(city="北京"), python.datetime.date(2027, 1, 2), 1)
    assert (ctx.tenant, ctx.task_id, ctx.requester, ctx.attempt) == ("acme", "t", "bob", 1)
    assert ctx.context == {"crm": {"tier": 1}}
    assert ctx.idempotency_key == (await rig.events("call_started"))[0]["key"]
    assert told(world) == ['{"to":{"city":"北京"},"on":"2027-01-02"}']


async def test_blocking_reads_run_together(rig, world, python):
    world.script(both(*(calls("meet", name=name) for name in "abc")), says("Done."))
    await rig.submit()
    assert told(world) == ["a", "b", "c"]


async def test_try_again_repeats_a_write_under_its_key(rig, world, python):
    world.script(calls("busy"), says("Done."))
    assert (await rig.submit()).status == "succeeded"
    first, second = python.seen
    assert (first.idempotency_key, second.attempt) == (second.idempotency_key, 2)


@pytest.mark.parametrize(
    ("code", "as_read", "as_write", "text"),
    [
        ("throw(handrail.ToolError('No such order.'))", "failed", "failed", "No such order."),
        ("throw(handrail.TryAgain('Busy.', after=60))", "retryable", "retryable", "Busy."),
        ("throw(handrail.TryAgain('Busy.', after=1e999))", "retryable", "retryable", "Busy."),
        ("throw(ConnectionError('\\udcff'))", "retryable", "unknown", "ConnectionError"),
        ("1 / 0", "failed", "unknown", "ZeroDivisionError"),
        ("next(iter(()))", "retryable", "unknown", "StopIteration"),
        ("throw(type('Panic', (BaseException,), {})())", "retryable", "unknown", "Panic"),
        ("throw(KeyboardInterrupt())", "retryable", "unknown", "KeyboardInterrupt"),
        ("throw(GeneratorExit())", "retryable", "unknown", "GeneratorExit"),
        ("sys.exit(1)", "retryable", "unknown", "SystemExit"),
        ("throw(asyncio.CancelledError())", "retryable", "unknown", "CancelledError"),
        ("object()", "failed", "succeeded", "Unable to serialize"),
        ("'\\udcff'", "failed", "succeeded", "surrogates"),
        ("'x' * 2**20", "failed", "succeeded", "it is over"),
    ],
)
async def test_each_way_that_a_function_ends_has_its_outcome(
    rig, world, python, code, as_read, as_write, text
):
    for tool, expected in (("read", as_read), ("write", as_write)):
        kind, detail = await first_outcome(rig, world, calls(tool, code=code), task_id=tool)
        assert kind == expected
        assert text in detail


@pytest.mark.parametrize("code", ["asyncio.Event().wait()", "meeting.wait()"])
async def test_a_write_that_times_out_is_unknown(rig, world, python, code):
    outcome = await first_outcome(rig, world, calls("hasty", code=code))
    python.meeting.abort()
    assert outcome == ("unknown", "no result within 0.1 s, and the function may still be running")


async def test_a_write_is_not_sent_after_its_deadline(rig, world, monkeypatch):
    await rig.start(rig.tool("pay", retries=0))
    with monkeypatch.context() as patch:
        patch.setattr("handrail.core.calls.machine.SEND_WINDOW", -1000)
        kind, detail = await first_outcome(rig, world, calls("pay"))
        assert (kind, world.called) == ("retryable", [])
        assert "deadline passed" in detail
    assert ((await rig.at_rest()).status, world.called) == ("succeeded", ["pay"])


async def test_a_write_that_raises_goes_to_a_person_and_not_to_the_model(rig, world, python):
    world.script(calls("hasty", code="seen.append(1) or 1 / 0"), says("Done."))
    assert [request.kind for request in (await rig.submit()).requests] == ["unknown_outcome"]
    assert (python.seen, len(world.prompts)) == ([1], 1)


async def test_arguments_that_break_the_schema_never_reach_the_tool(rig, world):
    amount = {"type": "integer", "maximum": 100}
    schema = {"type": "object", "properties": {"amount": amount}, "required": ["amount"]}
    tries = [{}, {"amount": "5"}, {"amount": 900}, {"amount": 5}]
    world.script(*(calls("pay", **arguments) for arguments in tries), says("Done."))
    await rig.start(rig.tool("pay", parameters=schema))
    await rig.submit()

    assert [request.body for request in world.requests] == [{"amount": 5}]
    assert all("amount" in text and "not run" in text for text in told(world)[:3])


async def test_a_get_carries_its_arguments_in_the_path_and_query(rig, world):
    http = {"method": "GET", "url": f"{world.url}/tools/find/{{id}}/x?v=1"}
    query = {"q": "a&b=c d+", "tags": ["甲", 2], "all": True, "none": None}
    world.script(calls("find", id="../a b?#%2F单", **query), calls("find", id=".."), says("Done."))
    await rig.start(rig.tool("find", "read", http=http, parameters={"properties": {"id": {}}}))
    await rig.submit(task_id="工单 1")

    (request,) = world.requests
    assert request.http.rel_url.raw_path == "/tools/find/..%2Fa%20b%3F%23%252F%E5%8D%95/x"
    pairs = [("v", "1"), ("q", "a&b=c d+"), ("tags", "甲"), ("tags", "2"), ("all", "true")]
    assert list(request.http.query.items()) == pairs
    assert (request.key, request.task_id) == (None, "%E5%B7%A5%E5%8D%95%201")
    assert "id cannot be '..'" in told(world)[1]


def oversize(_):
    return web.Response(body=b"x" * (MAX_PAYLOAD_BYTES + 1))


async def silence(_):
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("reply", "as_read", "as_write", "text"),
    [
        (status(201), "succeeded", "succeeded", "Because."),
        (status(303, Location="/tools/elsewhere"), "failed", "unknown", "HTTP 303"),
        (status(307, Location="/tools/elsewhere"), "failed", "unknown", "HTTP 307"),
        (status(404), "failed", "failed", "HTTP 404 Because."),
        (status(429), "retryable", "retryable", "HTTP 429"),
        (status(500), "retryable", "unknown", "HTTP 500"),
        (status(502, **{"Handrail-Executed": "false"}), "retryable", "retryable", "HTTP 502"),
        (status(503), "retryable", "retryable", "HTTP 503"),
        (oversize, "failed", "succeeded", "is over"),
        (drop, "retryable", "unknown", "connection broke"),
        (silence, "retryable", "unknown", "no reply within 1 s"),
    ],
)
async def test_each_reply_of_an_endpoint_has_its_outcome(
    rig, world, reply, as_read, as_write, text
):
    settings = {"http": {"not_executed": [503]}, "timeout": "1s" if reply is silence else "10s"}
    await rig.start(rig.tool("read", "read", retries=0, **settings) | rig.tool("write", **settings))
    for tool, expected in (("read", as_read), ("write", as_write)):
        world.tools[tool] = reply
        kind, detail = await first_outcome(rig, world, calls(tool), task_id=tool)
        assert kind == expected
        assert text in detail
    assert "elsewhere" not in world.called


@pytest.mark.parametrize("fault", ["closed port", "no TLS"])
async def test_a_write_that_never_connected_may_be_tried_again(rig, world, fault):
    url = f"https://127.0.0.1:{free_port() if fault == 'closed port' else world.port}/?key=secret"
    await rig.start(rig.tool("pay", http={"url": url}))
    kind, detail = await first_outcome(rig, world, calls("pay"))
    assert kind == "retryable"
    assert detail.startswith("cannot connect") and "secret" not in detail


async def test_not_found_is_an_empty_result(rig, world):
    world.tools["find"] = status(404)
    await rig.start(rig.tool("find", "read", http={"not_found": [404]}))
    assert await first_outcome(rig, world, calls("find")) == ("succeeded", None)


@pytest.mark.parametrize(
    ("header", "seconds"), [("120", 120), ("Fri, 01 Jan 2100 00:00:00 GMT", 3600)]
)
async def test_retry_after_parks_the_task_for_that_long(rig, world, header, seconds):
    world.tools["pay"] = status(429, **{"Retry-After": header})
    await rig.start(rig.tool("pay"))
    await first_outcome(rig, world, calls("pay"))

    waiting_for, (failure,) = (
        (await rig.reaches("waiting")).waiting_for,
        await rig.events(*OUTCOMES),
    )
    assert "a retry of pay" in waiting_for.reason
    assert round(waiting_for.until.timestamp() - failure["at"] / 1000) == seconds


@pytest.mark.parametrize("method", ["PUT", "DELETE"])
async def test_a_lost_reply_is_not_silently_repeated(rig, world, method):
    world.tools["change"] = drop
    await rig.start(rig.tool("change", http={"method": method}))
    assert (await first_outcome(rig, world, calls("change")))[0] == "unknown"
    assert [request.http.method for request in world.requests] == [method]


async def test_cookies_are_not_kept(rig, world):
    world.script(calls("visit", n=1), calls("visit", n=2), says("Done."))
    world.tools["visit"] = status(200, **{"Set-Cookie": "login=acme"})
    # The URL has a host name, because cookie jars ignore cookies from an IP address.
    await rig.start(rig.tool("visit", http={"url": f"http://localhost:{world.port}/tools/visit"}))
    await rig.submit()
    assert [request.http.headers.get("Cookie") for request in world.requests] == [None, None]


async def test_a_key_is_the_same_on_every_attempt_and_for_no_other_call(rig, world):
    world.script(calls("pay", amount=5), calls("pay", amount=5), says("Done."))
    world.tools["pay"] = in_turn(drop, status(500), ok)
    await rig.start(rig.tool("pay", idempotent=True, repeatable=True))
    assert [(await rig.submit(task_id=name)).status for name in "ab"] == ["succeeded"] * 2

    keys = [request.key for request in world.requests]
    assert [keys.index(key) for key in keys] == [0, 0, 0, 3, 4, 5]


async def test_a_read_that_keeps_failing_is_given_up_and_the_model_told(rig, world):
    world.script(calls("find"), says("Sorry."))
    world.tools["find"] = status(500)
    await rig.start(rig.tool("find", "read", retries=1))
    assert (await rig.submit()).output == "Sorry."
    assert len(world.requests) == 2
    assert "HTTP 500" in told(world)[0]


@pytest.fixture
async def price(rig, world):
    """Returns a function that ages the cache by some minutes, and then asks for a price."""
    cache = {"fresh": "10m", "stale": "20m", "if_error": "30m"}
    await rig.start(rig.tool("price", "read", retries=0, cache=cache))
    world.tools["price"] = lambda _: len(world.requests)

    async def ask(older=0, sku="A", **options):
        if older:
            await rig.stored.age_cached_result(older * 60_000)
        world.script(calls("price", sku=sku), says("Done."))
        await rig.submit(task_id=None, **options)
        return told(world)[0]

    return ask


async def test_a_fresh_result_is_served_only_for_the_same_arguments_and_requester(price):
    answers = [await price(), await price(9), await price(sku="B"), await price(requester="bob")]
    assert answers == ["1", "1", "2", "3"]


async def test_a_stale_result_is_served_and_refreshed_once(world, price):
    await price()
    release = world.hold("price", "new")
    for older in (15, 0):
        assert (await price(older)).startswith("1\nThis is not live: it is 9")
    release.set()

    async def it_is_refreshed():
        return await price() == "new"

    await until(it_is_refreshed)
    assert len(world.requests) == 2


@pytest.mark.parametrize(
    ("age", "code", "start"),
    [
        (25, 200, "Because."),
        (25, 503, "1\nThis is not live"),
        (25, 403, "Error: HTTP 403"),
        (35, 503, "Error: HTTP 503"),
    ],
)
async def test_an_old_result_is_served_only_in_an_outage(world, price, age, code, start):
    await price()
    world.tools["price"] = status(code)
    assert (await price(age)).startswith(start)
