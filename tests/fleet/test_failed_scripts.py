"""Tests that a script that fails changes nothing, is not an outage, and delays no other task."""

import pytest
from msgspec import Raw

from handrail.api.messages import TaskMessage
from handrail.core.model import events as ev
from handrail.engine.context import AppContext, ServiceSettings
from handrail.engine.submit.store import submit_task
from handrail.store import CommandFailed, OutboxMessage
from handrail.store.gates import Gate, Reservation
from handrail.store.journal import Commit
from handrail.store.redis.scripts import SCRIPTS, Script
from support.waiting import until
from support.world import calls, says

HOUR = 3_600_000


def logged_events(caplog):
    return {getattr(record, "event", None) for record in caplog.records}


async def contents(rig):
    """Returns every key of the namespace with its value, except the short-lived forecast."""
    read = {
        b"string": rig.redis.get,
        b"hash": rig.redis.hgetall,
        b"set": rig.redis.smembers,
        b"list": lambda key: rig.redis.lrange(key, 0, -1),
        b"zset": lambda key: rig.redis.zrange(key, 0, -1, withscores=True),
    }
    keys = set(await rig.redis.keys(rig.key("*"))) - {rig.key("forecast").encode()}
    return {key: await read[await rig.redis.type(key)](key) for key in keys}


@pytest.fixture
async def app(rig):
    rig.configure(agent={"merge_within": "1h"})
    servers = rig.servers
    app = AppContext(
        rig.project, ServiceSettings(servers.amqp_url, servers.redis_url, rig.namespace, HOUR)
    )
    await app.open()
    yield app
    await app.store.close()


def failing_at_the_end(script):
    """Returns a script that does all of its work and then raises an error."""
    libraries, opening, body = script.source.rpartition("return atomically(function()")
    body = body.removesuffix("end)")
    return Script(
        f"{libraries}{opening} (function(){body} end)() on_failure = nil error('broken') end)"
    )


async def test_a_script_that_fails_after_all_its_writes_has_changed_nothing(rig, app):
    async def fails_and_then_works(name, attempt):
        stored = await contents(rig)
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(SCRIPTS, name, failing_at_the_end(SCRIPTS[name]))
            with pytest.raises(CommandFailed, match="broken"):
                await attempt()
        assert await contents(rig) == stored
        reply = await attempt()
        assert await contents(rig) != stored
        return reply

    store, events = app.store, [ev.ModelReplied(turn="turn", text="text")]
    await submit_task(app, "acme", "t", TaskMessage(agent="agent", input="t", conversation_id="c"))
    for name, text in {"next": "next", "duplicate": "t"}.items():
        task = TaskMessage(agent="agent", input=text, conversation_id="c")
        await fails_and_then_works("accept", lambda n=name, t=task: submit_task(app, "acme", n, t))
    (claim,) = await fails_and_then_works("claim", lambda: store.schedule.claim(9, HOUR, True))
    reservations = [Reservation("work", Gate("acme:tool:x", slots=1))]
    for commit in (
        Commit(
            ref="acme:t",
            version=1,
            lease=claim.lease,
            events=events,
            move="stay",
            reservations=reservations,
            asking=True,
        ),
        Commit(
            ref="acme:t",
            version=2,
            lease=claim.lease,
            events=events,
            move="park",
            status="waiting",
            due=1,
            deliveries=["cards:x"],
        ),
    ):
        await fails_and_then_works("commit", lambda c=commit: store.journal.commit(c))
    await fails_and_then_works("sweep", lambda: store.schedule.sweep(9))
    (delivery,) = await fails_and_then_works(
        "delivery_claim", lambda: store.deliveries.claim(9, {}, HOUR)
    )
    await store.deliveries.update(delivery, "finish")
    ending = Commit(
        ref="acme:t",
        version=3,
        lease=None,
        events=events,
        move="finish",
        status="succeeded",
        messages=[OutboxMessage("id", Raw(b"{}"))],
    )
    await fails_and_then_works("commit", lambda: store.journal.commit(ending))


@pytest.mark.parametrize(
    "name", ["index:acme", "index:acme:running", "index:acme:succeeded", "letters", "due"]
)
async def test_a_key_of_the_wrong_type_is_moved_aside_and_the_task_finishes(
    rig, world, caplog, no_leftovers, name
):
    world.script(calls("pay"), says("Done."))
    await rig.start(rig.tool("pay"))
    caller = await rig.amqp()
    await rig.redis.set(rig.key(name), "foreign")

    result = await caller.ask("tasks", {"task_id": "t", "agent": "agent", "input": "Go."})

    assert (result["status"], world.called) == ("succeeded", ["pay"])
    assert [view.task_id for view in await rig.tasks("succeeded")] == ["t"]
    (aside,) = await rig.redis.keys(rig.key(f"damaged:*:{name}"))
    assert await rig.redis.get(aside) == b"foreign"
    assert "redis_command_failed" in logged_events(caplog)
    assert "redis_unavailable" not in logged_events(caplog)


async def test_a_submission_that_cannot_be_stored_is_refused_and_leaves_its_id_free(rig, caplog):
    await rig.start()
    caller, task = await rig.amqp(), {"task_id": "t", "agent": "agent", "input": "Go."}
    await rig.redis.set(rig.key("journal:acme:t"), "foreign")

    for _ in range(2):
        assert (await rig.request("POST", "/v1/tasks", json=task)).status_code >= 500
    assert (await caller.ask("tasks", task))["status"] == "rejected"
    assert await rig.tasks() == []
    assert "redis_unavailable" not in logged_events(caplog)

    await rig.redis.delete(rig.key("journal:acme:t"))
    assert (await caller.ask("tasks", task))["status"] == "succeeded"


async def assert_waits_for_a_repair(rig):
    async def is_parked():
        return (await rig.client().get("t")).waiting_for

    assert "Redis command failed" in (await until(is_parked)).reason


async def test_a_task_whose_commit_fails_waits_visibly_and_goes_on_after_a_repair(
    rig, world, no_leftovers
):
    world.script(calls("pay"), says("Done."))
    release = world.hold("pay")
    await rig.start(rig.tool("pay"))
    results = await (caller := await rig.amqp()).subscribe("#")
    await rig.enqueue("t")
    await until(lambda: world.requests)
    await rig.redis.set(rig.key("unfinished"), "no number")
    release.set()

    await assert_waits_for_a_repair(rig)
    assert await rig.events("task_finished") == []
    assert await results.get(fail=False) is None
    await rig.redis.set(rig.key("unfinished"), 1)
    assert (await caller.reply(results))["status"] == "succeeded"
    assert world.called == ["pay"]


@pytest.mark.parametrize("kind", ["journal", "task"])
async def test_a_task_with_a_damaged_key_holds_up_none_that_are_claimed_with_it(rig, kind):
    await rig.start(workers=0)
    await rig.enqueue("atz")
    await rig.redis.set(rig.key(f"{kind}:acme:t"), "foreign")
    await rig.run("worker")

    for name in "az":
        await rig.reaches("succeeded", task_id=name)
    assert {view.task_id for view in await rig.tasks()} >= {"a", "z"}
    if kind == "journal":
        await assert_waits_for_a_repair(rig)
        assert "WRONGTYPE" in (await rig.client().explain("t")).reasons[0].detail


async def test_a_damaged_wait_queue_stops_no_timer(rig, app):
    await submit_task(app, "acme", "t", TaskMessage(agent="agent", input="Go."))
    await app.store.journal.commit(
        Commit(ref="acme:t", version=1, lease=None, events=[], move="park", status="waiting", due=1)
    )
    await rig.redis.zadd(rig.key("gates"), {"acme:tool:x": 0})
    await rig.redis.zadd(rig.key("line:acme:tool:x"), {"acme:other": 0})
    await rig.redis.hset(rig.key("specs"), "acme:tool:x", "no JSON")

    assert (await app.store.schedule.sweep(9))[0] == 1
