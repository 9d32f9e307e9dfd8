"""Shows that each of the chaos run's invariants, and its leak check, can fail."""

from dataclasses import replace

import pytest

from chaos import invariants
from chaos.callers import ABORT, APPROVE
from chaos.leaks import leaks
from chaos.ledger import LedgerEntry, SentIntervention, TaskRecord
from chaos.scenarios import Scenario


def faultless():
    """Returns the record and the journal of a task that books, pays and is then aborted."""

    def entry(role, tool, at, of=None):
        return LedgerEntry(
            role, tool, "worker", at, "shop", f"{role} {tool}", {"amount": 10}, of, True
        )

    def sent(name, message, request):
        sender = {"intervention_id": name, "approver_id": "alice"}
        return SentIntervention(message | sender, request, 2, [{"applied": True}] * 2)

    entries = [
        entry("call", "book", 1),
        entry("call", "pay", 3),
        entry("undo", "pay", 4, "call pay"),
        entry("undo", "book", 5, "call book"),
    ]
    shown = {"request_id": "r", "tool": "pay", "arguments": {"amount": 10}}
    request = shown | {"expires_at": "2030-01-01T00:00:00Z"}
    result = {"tenant": "shop", "task_id": "t0", "status": "aborted", "finished_at": "noon"}
    result |= {"error": {"reason": "aborted"}, "not_undone": []}
    interventions = [sent("a", APPROVE, request), sent("b", ABORT, None)]
    journal = [
        *({"type": "call_started", "call": e.key, "tool": e.tool, "key": e.key} for e in entries),
        *({"type": "intervened", "intervention_id": name, "applied": True} for name in "ab"),
        {"type": "model_replied", "turn": "1"},
        {"type": "call_succeeded", "call": "call book"},
    ]
    return TaskRecord(Scenario(0, ("book", "pay")), 0, entries, interventions, [result]), journal


def succeed(record):
    record.interventions.pop()
    record.results[0] |= {"status": "succeeded", "error": None, "output": "Done with 0."}


# Each function spoils the record `r` or the journal `j` in a way that the invariant must detect.
FLAWS = [
    ("one_result", lambda r, j: r.results.append(r.results[0] | {"status": "failed"})),
    ("one_result", lambda r, j: r.results[0].update(tenant="bank")),
    ("right_ending", lambda r, j: r.results[0].update(status="failed")),
    ("no_repeated_write", lambda r, j: r.entries.append(r.entries[0])),
    ("no_repeated_write", lambda r, j: r.entries.append(replace(r.entries[0], key="another"))),
    ("no_skipped_write", lambda r, j: succeed(r)),
    ("only_what_was_approved", lambda r, j: r.entries[1].arguments.update(amount=900)),
    ("only_what_was_approved", lambda r, j: r.interventions[0].message.update(approver_id="bob")),
    ("only_what_was_approved", lambda r, j: setattr(r.entries[1], "at", 1)),
    (
        "only_what_was_approved",
        lambda r, j: r.interventions[0].request.update(expires_at="1970-01-01T00Z"),
    ),
    ("one_verdict", lambda r, j: r.interventions[0].verdicts.append({"applied": False})),
    ("one_verdict", lambda r, j: r.interventions.append(r.interventions[0])),
    ("undone_newest_first", lambda r, j: r.entries.append(r.entries.pop(2))),
    ("undone_newest_first", lambda r, j: r.entries.pop()),
    (
        "undone_newest_first",
        lambda r, j: r.entries.append(replace(r.entries[0], tool="ship", key="s")),
    ),
    ("tenants_apart", lambda r, j: setattr(r.entries[0], "tenant", "bank")),
    ("start_record_before_write", lambda r, j: j.pop(0)),
    ("steps_run_once", lambda r, j: j.append(j[0])),
    ("steps_run_once", lambda r, j: j.append(j[-2])),
    ("verdicts_recorded", lambda r, j: j[4].update(applied=False)),
]


@pytest.mark.parametrize(("invariant", "spoil"), FLAWS)
def test_an_invariant_detects_its_flaw(invariant, spoil):
    record, journal = faultless()
    assert invariants.violations(record, journal) == []
    spoil(record, journal)
    assert invariant in dict(invariants.violations(record, journal))


def test_every_invariant_has_a_flaw_to_detect():
    assert {
        invariant.__name__ for invariant in (*invariants.FROM_LEDGER, *invariants.WITH_JOURNAL)
    } == dict(FLAWS).keys()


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
