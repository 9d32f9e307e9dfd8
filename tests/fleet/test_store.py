"""Tests the scripts for commits, leases and pauses against a real Redis."""

import asyncio

import pytest
from msgspec import Raw
from yarl import URL

from handrail.api.admin import Pause
from handrail.api.messages import TaskMessage
from handrail.core.model import events as ev
from handrail.engine.context import AppContext, ServiceSettings
from handrail.engine.submit.store import submit_task
from handrail.store import NewerFormat, OutboxMessage
from handrail.store.journal import Commit, Committed, Fenced, JournalSlice
from handrail.store.schedule import TenantLimits
from handrail.util.time import to_datetime
from support.waiting import until

REF, HOUR = "acme:t", 3_600_000
TASK = TaskMessage(agent="agent", input="Go.")


class LossyProxy:
    """Forwards connections to Redis, and drops one in place of each of `replies_to_lose`."""

    def __init__(self, url):
        self.redis_url, self.replies_to_lose = URL(url), 0

    async def serve(self, reader, writer):
        replies, requests = await asyncio.open_connection(self.redis_url.host, self.redis_url.port)
        await asyncio.gather(self._copy(reader, requests), self._copy(replies, writer, lossy=True))

    async def _copy(self, reader, writer, lossy=False):
        while data := await reader.read(1 << 16):
            if lossy and self.replies_to_lose and not data.startswith(b"-NOSCRIPT"):
                self.replies_to_lose -= 1
                break
            writer.write(data)
        writer.close()


@pytest.fixture
async def proxy(servers):
    proxy = LossyProxy(servers.redis_url)
    server = await asyncio.start_server(proxy.serve, "127.0.0.1")
    proxy.url = str(proxy.redis_url.with_port(server.sockets[0].getsockname()[1]))
    yield proxy
    server.close()


@pytest.fixture
async def app(rig, proxy):
    rig.configure()
    app = AppContext(
        rig.project, ServiceSettings(rig.servers.amqp_url, proxy.url, rig.namespace, HOUR)
    )
    await app.open()
    yield app
    await app.store.close()


@pytest.fixture
async def store(app):
    """Returns a store that holds one queued task. No background sweep runs."""
    await submit_task(app, "acme", "t", TASK)
    return app.store


def model_reply(text):
    return [ev.ModelReplied(turn="turn", text=text)]


async def claim(store, duration=HOUR, take_suspect=True):
    (claimed,) = await store.schedule.claim(10, duration, take_suspect)
    return claimed


async def claim_and_let_expire(store):
    claimed = await claim(store, duration=1)

    async def has_expired():
        return (await store.schedule.sweep(10))[0]

    await until(has_expired)
    return claimed


async def stored_replies(store):
    return [event.text for event in (await store.journal.read(REF, 1)).events]


@pytest.mark.parametrize(
    ("move", "status"), [("stay", "running"), ("park", "waiting"), ("finish", "succeeded")]
)
async def test_a_commit_whose_reply_is_lost_counts_once(rig, store, proxy, move, status):
    commit = Commit(
        ref=REF,
        version=1,
        lease=(await claim(store)).lease,
        events=model_reply("once"),
        move=move,
        status=status,
    )
    proxy.replies_to_lose = 1
    assert await store.journal.commit(commit) == Committed(0, 0, [])
    assert proxy.replies_to_lose == 0
    assert (await stored_replies(store), (await store.views.get(REF)).status) == (["once"], status)
    assert await rig.leftovers() == []


async def test_a_lapsed_lease_can_neither_commit_nor_be_renewed(rig, store):
    old = await claim_and_let_expire(store)
    messages = [OutboxMessage("id", Raw(b"{}"), topic="news")]
    late = Commit(
        ref=REF,
        version=1,
        lease=old.lease,
        events=model_reply("late"),
        move="finish",
        status="succeeded",
        messages=messages,
    )
    assert await store.journal.commit(late) == Fenced()
    new = await claim(store)
    assert await store.journal.commit(late) == Fenced()

    assert await store.schedule.renew([(REF, old.lease), (REF, new.lease)], HOUR) == [-1, 1]
    assert (await stored_replies(store), await rig.leftovers()) == ([], [])


async def test_a_conflict_changes_nothing_and_returns_what_was_missed(store):
    lease = (await claim(store)).lease
    await store.journal.commit(
        Commit(
            ref=REF,
            version=1,
            lease=None,
            events=model_reply("outsider"),
            move="wake",
            status="queued",
        )
    )
    assert await store.schedule.claim(10, HOUR, True) == []

    stale = Commit(
        ref=REF,
        version=1,
        lease=lease,
        events=model_reply("stale"),
        move="finish",
        status="succeeded",
    )
    assert await store.journal.commit(stale) == await store.journal.read(REF, 1)
    assert (await store.journal.read(REF, 1)).events == model_reply("outsider")
    assert await store.journal.commit(
        Commit(ref=REF, version=2, lease=lease, events=model_reply("owner"), move="stay")
    ) == Committed(0, 0, [])
    assert await stored_replies(store) == ["outsider", "owner"]


async def test_of_equal_commits_on_one_version_one_wins(store):
    commit = Commit(ref=REF, version=1, lease=None, events=model_reply("same"), move="stay")
    replies = await asyncio.gather(*(store.journal.commit(commit) for _ in range(3)))
    assert [type(reply) for reply in replies] == [Committed, JournalSlice, JournalSlice]


async def test_an_outsider_who_finishes_a_task_ends_its_lease(rig, store):
    lease = (await claim(store)).lease
    await store.journal.commit(
        Commit(
            ref=REF,
            version=1,
            lease=None,
            events=model_reply("end"),
            move="finish",
            status="aborted",
        )
    )
    assert (
        await store.journal.commit(
            Commit(ref=REF, version=2, lease=lease, events=model_reply("more"), move="stay")
        )
        == Fenced()
    )
    assert await rig.leftovers() == []


async def test_two_lapses_make_a_suspect_and_progress_clears_it(store):
    assert [(await claim_and_let_expire(store)).expired_leases for _ in range(2)] == [0, 1]
    assert await store.schedule.claim(10, HOUR, take_suspect=False) == []
    suspect = await claim(store)
    assert suspect.suspect

    await store.journal.commit(
        Commit(
            ref=REF,
            version=1,
            lease=suspect.lease,
            events=model_reply("on"),
            move="wake",
            progress=True,
        )
    )
    assert (await claim(store, take_suspect=False)).expired_leases == 0


async def test_every_slot_freed_under_max_running_wakes_a_worker(app, store):
    for name in "abc":
        await submit_task(app, "acme", name, TASK)
    await store.schedule.set_tenant_limits([TenantLimits("acme", max_running=2, weight=1)])
    claims = await store.schedule.claim(10, HOUR, True)
    endings = [
        Commit(
            ref=c.ref,
            version=1,
            lease=c.lease,
            events=model_reply("end"),
            move="finish",
            status="succeeded",
        )
        for c in claims
    ]
    assert [await store.journal.commit(ending) for ending in endings] == [Committed(1, 0, [])] * 2


async def test_a_journal_from_a_later_release_is_not_misread(rig, store):
    await rig.redis.rpush(rig.key(f"journal:{REF}"), '{"format":2,"commit":"c","events":[]}')
    with pytest.raises(NewerFormat):
        await store.journal.read(REF)


async def test_an_id_that_is_not_text_fails_no_other_command(store):
    async def read(ref):
        return await store.views.get(ref)

    bad, good = await asyncio.gather(read("acme:\udcff"), read(REF), return_exceptions=True)
    assert (bad, good.status) == (None, "queued")


async def test_a_task_deleted_by_hand_holds_up_no_other(rig, store):
    await rig.redis.zadd(rig.key("ready:acme"), {"acme:deleted": 0})
    await rig.redis.zadd(rig.key("due"), {"acme:deleted": 0})
    await store.schedule.sweep(10)
    assert (await claim(store)).ref == REF


async def test_a_pause_nudges_each_task_that_it_applies_to_once_and_no_other(rig, store):
    await claim(store)
    async with rig.redis.pubsub() as pubsub:
        await pubsub.subscribe(rig.key("nudges"))
        for agent in ("other", "agent", "agent", None):
            pause = Pause(agent=agent, by="alice", since=to_datetime(0), comment=None)
            await store.gates.pause("acme", pause)
            await rig.redis.publish(rig.key("nudges"), "-")  # This marks the end of one pause.
        heard = []
        while heard.count(b"-") < 4:
            message = await until(lambda: pubsub.get_message(ignore_subscribe_messages=True))
            heard.append(message["data"])
    assert b" ".join(heard) == b"- acme:t - - acme:t -"
