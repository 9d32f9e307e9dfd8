"""Exceeds each limit in docs/reference/limits.md, while capping memory and time."""

import asyncio
import json
import zlib

import pytest
from aiohttp import web
from yarl import URL

from handrail.api.messages import Refusal, TaskMessage
from handrail.core.drivers import limits
from handrail.http_client import HttpClient
from handrail.util.json import MAX_PAYLOAD_BYTES
from handrail.util.json_schema import Schema, require_schema
from support.agent_runner import AgentRunner
from support.fuzz import capped
from support.world import both, calls, says

MIB = 1 << 20
BACKTRACKS = "^(a|aa)+$"
NEARLY = "a" * 100 + "!"


@pytest.fixture(scope="module")
def bomb():
    """Returns half a gibibyte, gzipped to half a mebibyte.

    A block that follows a full flush can be repeated, which saves compressing all of it.
    """
    packer = zlib.compressobj(wbits=31)
    first, block = (packer.compress(b" " * MIB) + packer.flush(zlib.Z_FULL_FLUSH) for _ in "12")
    return first + block * 511


@pytest.fixture
async def runner(world, tmp_path):
    async with AgentRunner(world, tmp_path) as ready:
        yield ready


def pouring(piece, content_type="application/json", **headers):
    """Returns a handler whose reply never ends."""

    async def pieces():
        while True:
            yield piece
            await asyncio.sleep(0)

    return lambda _: web.Response(body=pieces(), content_type=content_type, headers=headers)


def packed(bomb, content_type):
    headers = {"Content-Encoding": "gzip"}
    return lambda _: web.Response(body=bomb, content_type=content_type, headers=headers)


@pytest.mark.parametrize(
    ("members", "complaint"),
    [
        (f'"task_id": {"9" * 900_000}', "out of range"),
        ('"priority": 1e999999999', "out of range"),
        (f'"x": {"[" * 500_000}{"]" * 500_000}', "100 levels"),
        (f'"context": {json.dumps([{}] * 200_000)}', "context.0.source"),
        (f'"labels": {json.dumps(dict.fromkeys(range(50_000), ()))}', "labels"),
        (f'"start_at": "{"[]" * 500_000}x"', "start_at"),
        (f'"x": "{"a" * MAX_PAYLOAD_BYTES}"', "at most 1048576 bytes"),
    ],
    ids=["digits", "exponent", "depth", "context", "labels", "time", "size"],
)
def test_a_message_past_a_limit_gets_a_short_refusal(members, complaint):
    with capped(), pytest.raises(Refusal, match=complaint) as refusal:
        TaskMessage.read(f'{{"agent": "a", "input": "Go.", {members}}}'.encode())
    assert len(refusal.value.detail) < 1100


@pytest.mark.parametrize(
    ("schema", "value", "fault"),
    [
        ({"pattern": BACKTRACKS}, NEARLY, "too long to match"),
        ({"patternProperties": {BACKTRACKS: {}}}, {NEARLY: 1}, "too long to match"),
        ({"pattern": r"^\d+$"}, "12\n", "does not match"),
        ({"pattern": r"^\p{Han}[$]\$$"}, "元$$", None),
        ({"uniqueItems": True}, [{"n": n % 50_000} for n in range(50_001)], "non-unique"),
        ({"multipleOf": 0.01}, 19.99, None),
        ({"multipleOf": 0.3}, 10**400, "not a multiple"),
        ({"maxLength": 5}, "a" * MIB, "is too long"),
        ({"$ref": "#"}, 1, "nested too deeply"),
    ],
    ids=lambda part: str(part)[:30],
)
def test_a_schema_validates_within_a_cap(schema, value, fault):
    with capped():
        found = Schema(require_schema(schema)).problem(value)
    assert fault in found if fault else found is None


@pytest.mark.parametrize("keyword", ["$ref", "$dynamicRef"])
async def test_a_schema_never_fetches_a_reference(world, keyword):
    world.tools["schema"] = lambda _: {"type": "integer"}
    schema = {"properties": {"a": {keyword: f"{world.url}/tools/schema"}}}
    with pytest.raises(ValueError, match="must lead to a part of this schema"):
        await asyncio.to_thread(require_schema, schema)
    assert "leads nowhere" in await asyncio.to_thread(Schema(schema).problem, {"a": 1})
    assert world.requests == []


@pytest.mark.parametrize("form", ["endless", "packed"])
async def test_a_huge_result_fails_a_read_and_leaves_a_write_done(runner, world, bomb, form):
    huge = pouring(b" " * 65536) if form == "endless" else packed(bomb, "application/json")
    world.tools |= {"look": huge, "pay": huge}
    world.script(both(calls("look"), calls("pay")), says("Done."))
    runner.configure(runner.tool("look", "read") | runner.tool("pay"))
    with capped():
        await runner.run()
    read, write = (m["content"] for m in world.prompts[-1]["messages"][-2:])
    assert read.startswith("Error: its reply cannot be read: it is over 1048576 bytes")
    assert write.startswith("Done.\nIts result could not") and world.called == ["look", "pay"]


WORDS = b"data: %b\n\n" % json.dumps({"choices": [{"delta": says("word " * 2000)}]}).encode()
EVENTS = "text/event-stream"


@pytest.mark.parametrize(
    ("reply", "timeout", "why"),
    [
        (lambda bomb: packed(bomb, "application/json"), "2m", "the reply is over"),
        (lambda bomb: packed(bomb, EVENTS), "2m", "the reply is over"),
        (lambda _: pouring(b" " * 65536, EVENTS), "2m", "the reply is over"),
        (lambda _: pouring(WORDS, EVENTS), "2m", "cut off"),
        (lambda _: pouring(b": ping\n" * 999, EVENTS), "0.3s", "no reply within 0.3 s"),
        (lambda _: lambda _: both(*[calls("look")] * 5000), "2m", "at most 64 calls"),
    ],
    ids=["packed", "packed stream", "endless line", "endless words", "endless pings", "calls"],
)
async def test_a_runaway_model_ends_its_task_with_a_reason(
    runner, world, bomb, reply, timeout, why
):
    world.model = reply(bomb)
    agent = {"retries": 0, "limits": {"errors": 1}, "on_stop": "fail"}
    runner.configure(runner.tool("look", "read"), agent=agent, model={"timeout": timeout})
    with capped():
        ending = await runner.run(on_text=len)
    assert (ending.status, len(world.prompts), world.requests) == ("failed", 1, [])
    assert why in ending.error.detail


async def test_instructions_that_lack_a_field_are_no_fault_of_the_model(runner, world):
    runner.configure(agent={"instructions": "Refund {{ input.order }}."})
    error = (await runner.run({"id": 1})).error
    assert (error.reason, "'order'" in error.detail, world.prompts) == ("template_failed", True, [])


@pytest.mark.parametrize("body", [None, b"{}"])
async def test_no_http_request_is_sent_once_the_last_check_raises(world, body):
    def too_late():
        raise LookupError

    transport, url = HttpClient(), URL(f"{world.url}/tools/pay")
    world.tools["pay"] = lambda _: web.Response(headers={"Set-Cookie": "a=" + "b" * 20_000})
    with pytest.raises(LookupError):
        await transport.send("DELETE", url, {}, body, 30_000, MIB, last_check=too_late)
    reply = await transport.send("DELETE", url, {}, body, 30_000, MIB, last_check=lambda: None)
    await transport.close()
    assert (reply.status, world.called) == (200, ["pay"])


async def test_a_compressed_message_is_measured_as_it_unpacks(rig, bomb):
    await rig.start(workers=0)
    with capped():
        headers = {"Content-Encoding": "gzip"}
        response = await rig.request("POST", "/v1/tasks", content=bomb, headers=headers)
    assert (response.status_code, response.json()["reason"]) == (413, "too_large")


LOOP = """
    from handrail import End, Next, State, Workflow

    class Job(State):
        size: int
        page: str = ""

    flow = Workflow("flow", Job)
    flow.step("hold", "hold")
    grow = lambda s: Next("grow").set(page="x" * s.size)
    flow.step("grow", grow, to=["grow", "end"], max_visits=10**9)
    flow.step("end", End("done"))
"""


@pytest.mark.parametrize(
    ("size", "why"), [(MIB - 99, "64 MiB"), (1, "200 steps")], ids=["size", "steps"]
)
async def test_a_task_that_outgrows_its_journal_undoes_and_ends(rig, world, monkeypatch, size, why):
    monkeypatch.setattr(limits, "MAX_STEPS", 200)
    await rig.start(rig.tool("hold", undo="release"), python=LOOP)
    with capped(600, 40):
        await rig.client().submit("flow", {"size": size}, task_id="t")
        view = await rig.reaches("failed")
    assert (view.error.reason, view.not_undone) == ("journal_limit", [])
    assert why in view.error.detail and world.called == ["hold", "release"]


async def test_refused_interventions_cannot_fill_a_journal(rig, world):
    world.script(calls("pay"), says("Paid."))
    await rig.start(rig.tool("pay", "critical"))
    await rig.submit()
    for _ in range(5):
        assert (await rig.client("app").override("t", "x" * 900_000)).reason == "not_entitled"
    assert len(await rig.events("intervened")) == 3
    assert await rig.client().approve("t")
    assert (await rig.at_rest()).output == "Paid."
