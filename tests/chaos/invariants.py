"""Checks a finished task against the guarantees.

Each invariant is a generator that yields one description per violation. Those in FROM_LEDGER use
only the ledger and what callers were told, so they do not depend on Handrail's own records.
"""

from collections import Counter

from chaos.callers import deadline_of
from chaos.project import NEEDS_APPROVAL, UNDOABLE


def one_result(record):
    """Checks that every result that the caller got is for its own task, and that all agree."""
    first, *others = record.results
    scenario = record.scenario
    if (first["tenant"], first["task_id"]) != (scenario.tenant, scenario.task_id):
        yield f"its caller got the result of {first['tenant']}:{first['task_id']}"
    for other in others:
        if (other["status"], other["finished_at"]) != (first["status"], first["finished_at"]):
            yield f"it ended as {first['status']}, and at another time as {other['status']}"


def right_ending(record):
    """Checks that the task ended as its scenario and the applied interventions require."""
    scenario, view = record.scenario, record.results[0]
    ending = view["status"], view["error"]["reason"] if view["error"] else view["output"]
    if _applied(record, "abort"):
        expected = "aborted", "aborted"
    elif "poison" in scenario.steps:
        expected = "failed", "kills_workers"
    elif "wire" in scenario.steps:
        expected = "aborted", "approval_expired"
    elif scenario.fails:
        expected = "failed", "model_failed"
    else:
        expected = "succeeded", f"Done with {scenario.number}."
    if ending != expected:
        yield f"it ended as {ending}, and not as {expected}"


def no_repeated_write(record):
    """Checks that no write or undo took effect twice. Each rewind permits one more key."""
    effects = [entry for entry in record.entries if entry.effect]
    for (role, tool, _), times in Counter((e.role, e.tool, e.key) for e in effects).items():
        if times > 1:
            yield f"the {role} of {tool} took effect {times} times under one key"
    rewinds = sum("target_step" in sent.message for sent in _applied(record, "modify"))
    distinct_writes = {(e.tool, e.key) for e in record.effects("call")}
    for tool, times in Counter(tool for tool, _ in distinct_writes).items():
        if times > 1 + rewinds:
            yield f"{tool} took effect under {times} keys"


def no_skipped_write(record):
    """Checks that a successful task has all its writes in effect, except declined ones."""
    if record.results[0]["status"] == "succeeded":
        declined = _applied(record, "override") or _applied(record, "confirm", "reject")
        expected = set(record.scenario.steps) - {"look"} - (NEEDS_APPROVAL if declined else set())
        if sorted(in_effect := [effect.tool for effect in _in_effect(record)]) != sorted(expected):
            yield f"it succeeded with {in_effect} in effect, and not {sorted(expected)}"


def only_what_was_approved(record):
    """Checks that a write that needs approval was sent only as Alice had approved it in time."""
    approved = [
        (
            sent.request["tool"],
            sent.request["arguments"] | sent.message.get("new_params", {}),
            sent.at,
        )
        for sent in record.interventions
        if sent.applied
        and sent.message.get("decision") == "approve"
        and sent.message["approver_id"] == "alice"
        and sent.at < deadline_of(sent.request)
    ]
    for entry in record.entries:
        if entry.role == "call" and entry.tool in NEEDS_APPROVAL:
            asked = entry.tool, entry.arguments
            if not any((tool, shown) == asked and at < entry.at for tool, shown, at in approved):
                yield f"{entry.tool} was sent with {entry.arguments}, which nobody had approved"


def one_verdict(record):
    """Checks that an intervention's verdicts all agree, and that no request was settled twice."""
    for sent in record.interventions:
        if any(
            verdict != sent.verdicts[0] or verdict["applied"] is None for verdict in sent.verdicts
        ):
            yield f"{sent.message['intervention_id']} was answered with {sent.verdicts}"
    settled = Counter(
        sent.request["request_id"] for sent in record.interventions if sent.applied and sent.request
    )
    for request_id, times in settled.items():
        if times > 1:
            yield f"request {request_id} was settled {times} times"


def undone_newest_first(record):
    """Checks the order of undos, and that an unsuccessful task undid or reported every effect."""
    in_effect, view = [], record.results[0]
    for effect in (entry for entry in record.entries if entry.effect and entry.tool in UNDOABLE):
        if effect.role == "call":
            in_effect.append(effect.key)
        elif in_effect[-1:] == [effect.of]:
            in_effect.pop()
        else:
            yield f"{effect.tool} was undone when it was not the newest effect"
    if view["status"] != "succeeded":
        reported = [(left["tool"], left["arguments"]) for left in view["not_undone"]]
        for effect in _in_effect(record):
            if effect.tool in UNDOABLE:
                yield f"{effect.tool} was never undone"
            elif (effect.tool, effect.arguments) not in reported:
                yield f"{effect.tool} is still in effect, and the result does not say so"


def tenants_apart(record):
    """Checks that every tool call was made in the name of the task's own tenant."""
    for tenant in {entry.tenant for entry in record.entries} - {None, record.scenario.tenant}:
        yield f"a call for it was made as {tenant}"


FROM_LEDGER = (
    one_result,
    right_ending,
    no_repeated_write,
    no_skipped_write,
    only_what_was_approved,
    one_verdict,
    undone_newest_first,
    tenants_apart,
)


def start_record_before_write(record, journal):
    """Checks that the journal has a start record for each time that a write was sent."""
    start_records = [e for e in journal if e["type"] == "call_started" and "key" in e]
    sent = Counter(e.key for e in record.entries if e.key and e.role != "reconcile")
    for key, times in (sent - Counter(e["key"] for e in start_records)).items():
        yield f"{key} was sent {times} times more than the journal says"


def steps_run_once(record, journal):
    """Checks that no model turn or call was run again after its result had been recorded."""
    turns = Counter(e["turn"] for e in journal if e["type"] == "model_replied")
    if not _applied(record, "modify"):
        yield from (f"turn {turn} was answered {n} times" for turn, n in turns.items() if n > 1)
    done = set()
    for event in journal:
        if event["type"] == "call_succeeded":
            done.add(event["call"])
        elif event["type"] == "call_started" and event["call"] in done:
            yield f"{event['tool']} was started again after its result was recorded"


def verdicts_recorded(record, journal):
    """Checks that the journal has each intervention once, with the verdict that its sender got."""
    for sent in record.interventions:
        name = sent.message["intervention_id"]
        stored = [e["applied"] for e in journal if e.get("intervention_id") == name]
        if stored != [sent.applied]:
            yield f"{name} was answered with {sent.verdicts}, and the journal has {stored}"


WITH_JOURNAL = (start_record_before_write, steps_run_once, verdicts_recorded)


def violations(record, journal=None):
    """Returns (invariant name, description) pairs. Without a journal, skips WITH_JOURNAL."""
    found = [(invariant.__name__, text) for invariant in FROM_LEDGER for text in invariant(record)]
    invariants = () if journal is None else WITH_JOURNAL
    return found + [
        (invariant.__name__, text)
        for invariant in invariants
        for text in invariant(record, journal)
    ]


def peak_concurrency(entries):
    """Returns the largest number of these requests that overlapped, and when that was."""
    moments = sorted(m for entry in entries for m in ((entry.at, 1), (entry.until, -1)))
    level, most, when = 0, 0, 0
    for moment, change in moments:
        level += change
        most, when = max((most, when), (level, moment))
    return most, when


def _applied(record, kind, decision=None):
    """Returns the applied interventions of this kind, optionally only those with this decision."""
    return [
        sent
        for sent in record.interventions
        if sent.applied
        and sent.message["intervention_type"] == kind
        and decision in (None, sent.message.get("decision"))
    ]


def _in_effect(record):
    """Returns the writes that took effect and were not undone."""
    undone = {undo.of for undo in record.effects("undo")}
    return [effect for effect in record.effects("call") if effect.key not in undone]
