"""Every rule of the judge, and the leak check, can fail."""

from dataclasses import replace

import pytest

from chaos import judge
from chaos.leaks import leaks
from chaos.ledger import Record, Say, Visit
from chaos.people import ABORT, APPROVE
from chaos.stories import Story


def faultless():
    """A task that books, pays with approval, and is then aborted."""

    def visit(role, tool, at, of=None):
        return Visit(role, tool, "worker", at, "shop", f"{role} {tool}", {"amount": 10}, of, True)

    def say(name, message, request):
        sender = {"intervention_id": name, "approver_id": "alice"}
        return Say(message | sender, request, 2, [{"applied": True}] * 2)

    visits = [
        visit("call", "book", 1),
        visit("call", "pay", 3),
        visit("undo", "pay", 4, "call pay"),
        visit("undo", "book", 5, "call book"),
    ]
    shown = {"request_id": "r", "tool": "pay", "arguments": {"amount": 10}}
    request = shown | {"expires_at": "2030-01-01T00:00:00Z"}
    result = {"tenant": "shop", "task_id": "t0", "status": "aborted", "finished_at": "noon"}
    result |= {"error": {"reason": "aborted"}, "not_undone": []}
    says = [say("a", APPROVE, request), say("b", ABORT, None)]
    journal = [
        *({"type": "call_started", "call": v.key, "tool": v.tool, "key": v.key} for v in visits),
        *({"type": "intervened", "intervention_id": name, "applied": True} for name in "ab"),
        {"type": "model_replied", "turn": "1"},
        {"type": "call_succeeded", "call": "call book"},
    ]
    return Record(Story(0, ("book", "pay")), 0, visits, says, [result]), journal


def succeed(record):
    record.says.pop()
    record.results[0] |= {"status": "succeeded", "error": None, "output": "Done with 0."}


FLAWS = [
    ("one_result", lambda r, j: r.results.append(r.results[0] | {"status": "failed"})),
    ("one_result", lambda r, j: r.results[0].update(tenant="bank")),
    ("right_ending", lambda r, j: r.results[0].update(status="failed")),
    ("no_repeated_write", lambda r, j: r.visits.append(r.visits[0])),
    ("no_repeated_write", lambda r, j: r.visits.append(replace(r.visits[0], key="another"))),
    ("no_skipped_write", lambda r, j: succeed(r)),
    ("only_what_was_approved", lambda r, j: r.visits[1].arguments.update(amount=900)),
    ("only_what_was_approved", lambda r, j: r.says[0].message.update(approver_id="bob")),
    ("only_what_was_approved", lambda r, j: setattr(r.visits[1], "at", 1)),
    ("only_what_was_approved", lambda r, j: r.says[0].request.update(expires_at="1970-01-01T00Z")),
    ("one_verdict", lambda r, j: r.says[0].verdicts.append({"applied": False})),
    ("one_verdict", lambda r, j: r.says.append(r.says[0])),
    ("undone_newest_first", lambda r, j: r.visits.append(r.visits.pop(2))),
    ("undone_newest_first", lambda r, j: r.visits.pop()),
    (
        "undone_newest_first",
        lambda r, j: r.visits.append(replace(r.visits[0], tool="ship", key="s")),
    ),
    ("tenants_apart", lambda r, j: setattr(r.visits[0], "tenant", "bank")),
    ("intent_before_write", lambda r, j: j.pop(0)),
    ("steps_run_once", lambda r, j: j.append(j[0])),
    ("steps_run_once", lambda r, j: j.append(j[-2])),
    ("verdicts_recorded", lambda r, j: j[4].update(applied=False)),
]


@pytest.mark.parametrize(("rule", "spoil"), FLAWS)
def test_a_rule_finds_its_flaw(rule, spoil):
    record, journal = faultless()
    assert judge.violations(record, journal) == []
    spoil(record, journal)
    assert rule in dict(judge.violations(record, journal))


def test_every_rule_is_shown_a_flaw():
    assert {rule.__name__ for rule in (*judge.OUTSIDE, *judge.WITH_JOURNAL)} == dict(FLAWS).keys()


async def test_the_leak_check_finds_keys_slots_and_reservations(rig):
    hashes = {"running": {"shop": 1, "bank": 0}, "budget:b": {"reserved": 5}, "weights": {"a": 1}}
    for name, fields in hashes.items():
        await rig.redis.hset(rig.key(name), mapping=fields)
    await rig.redis.mset({rig.key(name): 1 for name in ("holds:t", "rate:a", "unfinished")})
    await rig.redis.set(rig.key("rate:b"), 1, ex=600)
    assert await leaks(rig.redis, rig.key("")) == [
        "1 slots of shop",
        "1 tasks that count as unfinished",
        "5 reserved of budget:b",
        "rate:a never expires",
        "the key holds:t",
    ]
