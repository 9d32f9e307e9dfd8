"""Holds a finished task to the guarantees. Each rule yields what it finds wrong.

The rules in OUTSIDE ask Handrail nothing: they read only the ledger and what callers were told.
"""

from collections import Counter

from chaos.people import deadline_of
from chaos.stories import GATED, UNDOABLE


def one_result(record):
    first, *others = record.results
    story = record.story
    if (first["tenant"], first["task_id"]) != (story.tenant, story.task_id):
        yield f"its caller got the result of {first['tenant']}:{first['task_id']}"
    for other in others:
        if (other["status"], other["finished_at"]) != (first["status"], first["finished_at"]):
            yield f"it ended as {first['status']}, and at another time as {other['status']}"


def right_ending(record):
    story, view = record.story, record.results[0]
    ending = view["status"], view["error"]["reason"] if view["error"] else view["output"]
    if _applied(record, "abort"):
        due = "aborted", "aborted"
    elif "poison" in story.steps:
        due = "failed", "kills_workers"
    elif "wire" in story.steps:
        due = "aborted", "approval_expired"
    elif story.fails:
        due = "failed", "model_failed"
    else:
        due = "succeeded", f"Done with {story.number}."
    if ending != due:
        yield f"it ended as {ending}, and not as {due}"


def no_repeated_write(record):
    effects = [visit for visit in record.visits if visit.effect]
    for (role, tool, _), times in Counter((e.role, e.tool, e.key) for e in effects).items():
        if times > 1:
            yield f"the {role} of {tool} took effect {times} times under one key"
    rewinds = sum("target_step" in say.message for say in _applied(record, "modify"))
    for tool, times in Counter(
        t for t, _ in {(e.tool, e.key) for e in record.effects("call")}
    ).items():
        if times > 1 + rewinds:
            yield f"{tool} took effect under {times} keys"


def no_skipped_write(record):
    if record.results[0]["status"] == "succeeded":
        declined = _applied(record, "override") or _applied(record, "confirm", "reject")
        due = set(record.story.steps) - {"look"} - (GATED if declined else set())
        if sorted(standing := [effect.tool for effect in _standing(record)]) != sorted(due):
            yield f"it succeeded with {standing} standing, and not {sorted(due)}"


def only_what_was_approved(record):
    approved = [
        (say.request["tool"], say.request["arguments"] | say.message.get("new_params", {}), say.at)
        for say in record.says
        if say.applied
        and say.message.get("decision") == "approve"
        and say.message["approver_id"] == "alice"
        and say.at < deadline_of(say.request)
    ]
    for visit in record.visits:
        if visit.role == "call" and visit.tool in GATED:
            asked = visit.tool, visit.arguments
            if not any((tool, shown) == asked and at < visit.at for tool, shown, at in approved):
                yield f"{visit.tool} was sent with {visit.arguments}, which nobody had approved"


def one_verdict(record):
    for say in record.says:
        if any(
            verdict != say.verdicts[0] or verdict["applied"] is None for verdict in say.verdicts
        ):
            yield f"{say.message['intervention_id']} was answered with {say.verdicts}"
    settled = Counter(
        say.request["request_id"] for say in record.says if say.applied and say.request
    )
    for request_id, times in settled.items():
        if times > 1:
            yield f"request {request_id} was settled {times} times"


def undone_newest_first(record):
    standing, view = [], record.results[0]
    for effect in (visit for visit in record.visits if visit.effect and visit.tool in UNDOABLE):
        if effect.role == "call":
            standing.append(effect.key)
        elif standing[-1:] == [effect.of]:
            standing.pop()
        else:
            yield f"{effect.tool} was undone when it was not the newest effect"
    if view["status"] != "succeeded":
        said = [(left["tool"], left["arguments"]) for left in view["not_undone"]]
        for effect in _standing(record):
            if effect.tool in UNDOABLE:
                yield f"{effect.tool} was never undone"
            elif (effect.tool, effect.arguments) not in said:
                yield f"{effect.tool} stands, and the result does not say so"


def tenants_apart(record):
    for tenant in {visit.tenant for visit in record.visits} - {None, record.story.tenant}:
        yield f"a call for it was made as {tenant}"


OUTSIDE = (
    one_result,
    right_ending,
    no_repeated_write,
    no_skipped_write,
    only_what_was_approved,
    one_verdict,
    undone_newest_first,
    tenants_apart,
)


def intent_before_write(record, journal):
    intents = [e for e in journal if e["type"] == "call_started" and "key" in e]
    sent = Counter(v.key for v in record.visits if v.key and v.role != "reconcile")
    for key, times in (sent - Counter(intent["key"] for intent in intents)).items():
        yield f"{key} was sent {times} times more than the journal says"


def steps_run_once(record, journal):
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
    for say in record.says:
        name = say.message["intervention_id"]
        stored = [e["applied"] for e in journal if e.get("intervention_id") == name]
        if stored != [say.applied]:
            yield f"{name} was answered with {say.verdicts}, and the journal has {stored}"


WITH_JOURNAL = (intent_before_write, steps_run_once, verdicts_recorded)


def violations(record, journal=None):
    """Pairs of a rule's name and what it found."""
    found = [(rule.__name__, text) for rule in OUTSIDE for text in rule(record)]
    rules = () if journal is None else WITH_JOURNAL
    return found + [(rule.__name__, text) for rule in rules for text in rule(record, journal)]


def most_at_once(visits):
    moments = sorted(m for visit in visits for m in ((visit.at, 1), (visit.until, -1)))
    level, most, when = 0, 0, 0
    for moment, change in moments:
        level += change
        most, when = max((most, when), (level, moment))
    return most, when


def _applied(record, kind, decision=None):
    return [
        say
        for say in record.says
        if say.applied
        and say.message["intervention_type"] == kind
        and decision in (None, say.message.get("decision"))
    ]


def _standing(record):
    undone = {undo.of for undo in record.effects("undo")}
    return [effect for effect in record.effects("call") if effect.key not in undone]
