"""Tests that each task sent over AMQP is answered, and that a refused one becomes a dead letter."""

import asyncio
import json
import struct

import pytest
from aio_pika.exceptions import ChannelPreconditionFailed
from pamqp.commands import Basic

from handrail.util.json import MAX_PAYLOAD_BYTES
from support.waiting import until
from support.world import calls, says

pytestmark = pytest.mark.usefixtures("no_leftovers")

NAMELESS = {"agent": "agent", "input": "Go."}
TASK = NAMELESS | {"task_id": "t"}


@pytest.fixture
async def caller(rig):
    await rig.start()
    return await rig.amqp()


async def test_a_repeat_is_answered_again_under_the_same_message_id(world, caller):
    answers = []
    for _ in range(2):
        await caller.send("tasks", TASK, correlation_id="c1")
        answer = await caller.take()
        answers.append((answer.message_id, answer.correlation_id, answer.body))
    assert answers[0] == answers[1]
    assert (answer.correlation_id, answer.delivery_mode) == ("c1", 2)
    assert json.loads(answer.body)["output"] == "Done."
    assert len(world.prompts) == 1


async def test_everyone_who_sent_a_task_gets_its_result(rig, world):
    world.script(calls("work"), says("Done."))
    release = world.hold("work")
    await rig.start(rig.tool("work"))
    first, before_the_end, after_the_end = [await rig.amqp() for _ in range(3)]
    await first.send("tasks", TASK)
    await until(lambda: world.requests)
    await before_the_end.send("tasks", TASK)
    await until(lambda: rig.events("reply_requested"))
    release.set()

    result = await first.reply()
    assert result["status"] == "succeeded"
    assert await before_the_end.reply() == await after_the_end.ask("tasks", TASK) == result
    assert world.called == ["work"]


async def test_concurrent_repeats_each_get_an_answer(world, caller):
    names = {str(number) for number in range(20)}
    await asyncio.gather(*(caller.send("tasks", TASK, correlation_id=name) for name in names))
    assert {(await caller.take()).correlation_id for _ in names} == names
    assert len(world.prompts) == 1


async def test_a_generated_id_repeats_only_with_its_message_id_and_content(caller):
    sendings = [("m1", "a"), ("m1", "a"), ("m2", "a"), ("m1", "b")]
    ids = [
        (await caller.ask("tasks", NAMELESS | {"input": text}, message_id=message_id))["task_id"]
        for message_id, text in sendings
    ]
    for _ in range(2):
        await caller.send_without_id("tasks", NAMELESS)
        ids.append((await caller.reply())["task_id"])
    assert [ids.index(made) for made in ids] == [0, 0, 2, 3, 4, 5]


@pytest.mark.parametrize("seen_before", [True, False])
async def test_a_redelivery_without_any_id_runs_once(rig, world, caller, seen_before):
    if seen_before:
        await caller.send_without_id("tasks", NAMELESS)
        await caller.reply()
    await rig.intake.stop()
    await caller.send_without_id("tasks", NAMELESS)
    queue = await caller.channel.get_queue(f"{rig.namespace}.tasks")
    await (await until(lambda: queue.get(fail=False))).reject(requeue=True)
    await rig.run("intake")

    assert (await caller.reply())["status"] == "succeeded"
    assert len(world.prompts) == 1
    if seen_before:
        assert (await caller.rejected()).headers["x-handrail-reason"] == "possible_duplicate"


async def test_a_bad_message_is_answered_and_becomes_a_dead_letter(rig, caller):
    await caller.ask("tasks", TASK)
    for body, task_id, reason, hint in [
        (b"", None, "invalid", "not JSON"),
        (b"\xff\xfe", None, "invalid", "not JSON"),
        (b"[" * 5000 + b"]" * 5000, None, "invalid", "100 levels"),
        ({"task_id": 7, "agent": "agent"}, "7", "invalid", "input"),
        (TASK | {"input": "x" * MAX_PAYLOAD_BYTES}, None, "too_large", "at most"),
        (TASK | {"agent": "代理"}, "t", "unknown_agent", "代理"),
        (TASK | {"tenant": "other"}, "t", "wrong_tenant", "other"),
        (TASK | {"input": "No."}, "t", "conflict", "other content"),
    ]:
        sent = body if isinstance(body, bytes) else json.dumps(body).encode()
        await caller.send("tasks", sent, correlation_id="c1", message_id="m1")
        answer, kept = await caller.take(), await caller.rejected()
        detail = kept.headers["x-handrail-detail"]
        error = {"reason": reason, "detail": detail}
        assert json.loads(answer.body) == {"task_id": task_id, "status": "rejected", "error": error}
        assert hint in detail
        assert (kept.body, kept.headers["x-handrail-reason"]) == (sent, reason)
        assert (answer.correlation_id, kept.headers["x-handrail-message-id"]) == ("c1", "m1")
    assert len(await rig.tasks()) == 1


@pytest.mark.parametrize("reply_to", [None, "gone", "amq.rabbitmq.reply-to.gone"])
async def test_a_reply_with_no_recipient_blocks_nothing(rig, caller, reply_to):
    await caller.send("tasks", b"?", reply_to=reply_to)
    await caller.send("tasks", TASK, reply_to=reply_to)
    assert (await caller.rejected()).body == b"?"
    await rig.all_succeed(1)


@pytest.mark.parametrize(
    ("name", "wire"),
    [
        ("timestamp", struct.pack(">Q", 1_800_000_000_000)),
        ("timestamp", struct.pack(">Q", 1_800_000_000_000_000_000)),
        ("correlation_id", b"\x04\xff\xfe\x00\x01"),
        ("message_id", b"\x04\xff\xfe\x00\x01"),
        ("headers", b"\x00\x00\x00\x04\x01\xe9t\x01"),
        ("delivery_mode", b"\x00"),
    ],
    ids=[
        "milliseconds",
        "nanoseconds",
        "binary correlation",
        "binary id",
        "latin-1 header",
        "mode",
    ],
)
async def test_odd_properties_do_not_block_the_consumer(rig, caller, name, wire):
    class Odd(Basic.Properties):
        def marshal(self):
            return struct.pack(">H", self.flags[name]) + wire

    channel = await caller.channel.get_underlay_channel()
    body = json.dumps(NAMELESS).encode()
    try:
        await channel.basic_publish(body, exchange=f"{rig.namespace}.tasks", properties=Odd())
    except ChannelPreconditionFailed:
        if name != "delivery_mode":
            raise
        pytest.skip(
            "needs RabbitMQ 4, because 3.10 itself refuses an unknown delivery mode: "
            "unset HANDRAIL_RABBITMQ_SERVER, and the tests install it unless one is on PATH"
        )
    assert (await caller.ask("tasks", TASK))["status"] == "succeeded"
    await rig.all_succeed(2)


@pytest.mark.parametrize("name", ["tasks", "work"])
async def test_a_deleted_queue_comes_back_with_its_consumer(rig, caller, name):
    queue = f"{rig.namespace}.{name}"
    await caller.channel.queue_delete(queue)
    await until(lambda: caller.consumers(queue))
    assert (await caller.ask("tasks", TASK))["status"] == "succeeded"


async def test_a_deleted_events_exchange_comes_back(rig, caller):
    await caller.channel.exchange_delete(f"{rig.namespace}.events")
    assert (await caller.ask("tasks", TASK))["status"] == "succeeded"


async def test_a_flood_of_bad_messages_is_kept_although_their_queue_was_deleted(rig, caller):
    await caller.channel.queue_delete(f"{rig.namespace}.rejected")
    bodies = {b"bad %d" % number for number in range(250)}
    await asyncio.gather(*(caller.send("tasks", body) for body in bodies))
    for _ in bodies:
        assert (await caller.reply())["status"] == "rejected"
    while bodies:
        bodies.discard((await caller.rejected()).body)
