"""Tests that a submission counts as a repeat only if the earlier task does all that it asks."""

import time

import pytest

from support.rig import ACME, KEYS
from support.waiting import until

TASK = {"agent": "agent", "input": "Go."}
VISITOR = "visitor-key-0123456789"
LATER, STILL_LATER = "2030-01-01T00:00:00Z", "2030-01-02T00:00:00Z"


@pytest.fixture
async def post(rig, world):
    tenant = ACME | {
        "api_keys": [KEYS["app"], {"key": VISITOR, "scopes": ["submit"], "role": "visitor"}],
        "roles": {"visitor": {"tools": []}},
        "webhooks": {"secret": "whsec_" + "A" * 32, "allow": [world.url]},
    }
    await rig.start(agent={"merge_within": "1h"}, tenants={"acme": tenant}, workers=0)

    async def answer_to(who="app", headers=None, **fields):
        if "webhook" in fields:
            fields["webhook"] = world.url + fields["webhook"]
        reply = await rig.request("POST", "/v1/tasks", who, headers, json=TASK | fields)
        return reply.json()

    return answer_to


async def test_only_submissions_that_agree_in_everything_are_merged(post):
    variants = [
        {},
        {"start_at": LATER},
        {"start_at": STILL_LATER},
        {"start_at": "2020-01-01T00:00:00Z"},
        {"who": VISITOR},
        {"webhook": "/one"},
        {"webhook": "/two"},
        {"priority": 1},
        {"labels": {"shop": "a"}},
        {"metadata": {"order": 1}},
        {"requester": "ann"},
        {"requester": "ann", "who": "alice"},
        {"requester": "ann", "who": "bob"},
    ]
    first = [(await post(**variant))["task_id"] for variant in variants]
    again = [(await post(**variant))["task_id"] for variant in variants]
    assert len(set(first)) == len(variants)
    assert again == first


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"start_at": STILL_LATER}, "start_at (2030-01-01T00:00:00+00:00)"),
        ({"start_at": None}, "start_at"),
        ({"webhook": "/hook"}, "webhook"),
        ({"who": VISITOR}, "role"),
    ],
)
@pytest.mark.parametrize("name", [{"task_id": "t"}, {"headers": {"Idempotency-Key": "k"}}])
async def test_an_id_that_is_reused_with_another_start_role_or_webhook_is_a_conflict(
    rig, post, name, change, named
):
    task = name | {"start_at": LATER}
    first = await post(**task)
    refused = await post(**task | change)
    assert (refused["reason"], named in refused["detail"]) == ("conflict", True)
    assert (await post(**task, metadata={"attempt": 2}))["task_id"] == first["task_id"]
    assert len(await rig.tasks()) == 1


async def test_a_retry_that_gives_the_present_time_again_is_the_same_task(post):
    for ago in (9, 8):
        assert (await post(task_id="t", start_at=time.time() - ago))["task_id"] == "t"


async def test_a_generated_id_is_the_same_as_in_the_first_release(post):
    made = await post(headers={"Idempotency-Key": "k"}, start_at=LATER, labels={"shop": "a"})
    assert made["task_id"] == "23008832f321896a981d74e13506baa5"


async def test_a_short_merge_window_does_not_shorten_the_one_for_redeliveries(rig, world):
    await rig.start(agent={"merge_within": "1ms"})
    caller = await rig.amqp()
    await caller.send_without_id("tasks", TASK)
    first = await caller.reply()
    await rig.intake.stop()
    await caller.send_without_id("tasks", TASK)
    queue = await caller.channel.get_queue(f"{rig.namespace}.tasks")
    await (await until(lambda: queue.get(fail=False))).reject(requeue=True)
    await rig.run("intake")

    assert (await caller.reply(), len(world.prompts)) == (first, 1)


async def test_an_idempotency_key_with_other_content_is_a_conflict(rig, post):
    def fetched_at(moment, key):
        context = [{"source": "crm", "data": {"fetched_at": moment}}]
        return post(headers={"Idempotency-Key": key}, context=context)

    first = await fetched_at(1, "k")
    assert (await fetched_at(1, "merged"))["task_id"] == first["task_id"]
    for key in ("k", "merged"):
        refused = await fetched_at(2, key)
        assert (refused["reason"], "Idempotency-Key" in refused["detail"]) == ("conflict", True)
        assert (await fetched_at(1, key))["task_id"] == first["task_id"]
    assert len(await rig.tasks()) == 1
    lifetimes = [await rig.redis.ttl(k) for k in await rig.stored.keys("idempotency:*")]
    assert [round(seconds / 3600) for seconds in lifetimes] == [24, 24]


async def test_a_refused_submission_does_not_use_up_its_idempotency_key(post):
    headers = {"Idempotency-Key": "k"}
    assert (await post(headers=headers, agent="nobody"))["reason"] == "unknown_agent"
    assert (await post(headers=headers))["status"] == "queued"


async def test_a_header_that_only_looks_like_a_dry_run_is_accepted(post):
    for name in ("X-Foundry-Run-Id", "x-laundry-run", "FoundryRunId"):
        assert (await post(headers={name: "r1"}))["status"] == "queued"
    for name in ("X-Foundry-Dry-Run", "isDryRun", "x-enabledryrun"):
        assert (await post(headers={name: "true"}))["reason"] == "invalid"
