"""What a model is told of its task so far, before any protocol gives that a shape.

Between two `Condensed` events it only grows at its end, so that servers can reuse their work.
"""

import re
from collections.abc import Iterator, Sequence

from msgspec import Struct

from handrail.core.drivers import builtins
from handrail.core.drivers.agent import pinned
from handrail.core.drivers.interpolation import fill
from handrail.core.model.flow import Agent, Example, Flow
from handrail.core.model.state import Call, TaskState, Turn
from handrail.llm.results import tell
from handrail.util.jinja import defuse
from handrail.util.json import JsonObject, as_text
from handrail.util.text import shorten

_BRIEF = 200
_NOTES = 20
_WRITES = 10
_REPEATED = "This told you nothing new. Do something different, or give your answer."
_WRAP_UP = (
    "You must stop now. Call no more tools. Give your best answer from what you know, "
    "and say what is still open."
)


class CallRecord(Struct, frozen=True):
    tool: str
    arguments: JsonObject
    result: str
    cut: bool = False


class Round(Struct, frozen=True):
    """One reply of the model, and what came of it: a result for each call, or a complaint."""

    text: str
    outcomes: Sequence[CallRecord] = ()
    complaint: str | None = None


class Transcript(Struct, frozen=True):
    request: str
    rounds: Sequence[Round] = ()


def of_task(flow: Flow, task: TaskState, agent: Agent) -> Transcript:
    numbers = range(task.loop.layout.briefed, len(task.loop.turns))
    rounds = [round_of(flow, task, agent, number) for number in numbers]
    parts = [*_pinned(task, agent), *_condensed_once(flow, task, agent), agent.reminder]
    if not rounds and task.loop.stopped:
        parts.append(_WRAP_UP)
    return Transcript("\n\n".join(filter(None, parts)), rounds)


def of_example(example: Example) -> Transcript:
    rounds = [
        Round("", [CallRecord(c.tool, c.arguments, as_text(c.result))]) for c in example.calls
    ]
    return Transcript(as_text(example.input), rounds)


def request_of(task: TaskState, agent: Agent) -> str:
    facts = (f"Context from {fact.source}: {as_text(fact.data)}" for fact in task.accepted.context)
    return defuse("\n\n".join([fill(agent.input, task), *facts]))


def round_of(flow: Flow, task: TaskState, agent: Agent, number: int) -> Round:
    loop, turn = task.loop, task.loop.turns[number]
    remarks = (
        turn.repeat and _REPEATED,
        turn.advice and f"A person says: {turn.advice}",
        agent.reminder,
        loop.stopped and number + 1 == loop.stopped_at and _WRAP_UP,
    )
    # On the last result, because some chat templates take no user message after one.
    ending = "".join([f"\n\n{remark}" for remark in remarks if remark])
    calls = [task.calls[name] for name in turn.calls]
    # A turn is in every later prompt, and reads the same there unless one of these has changed.
    if turn.wording[:-1] != (sources := [flow, number, ending, calls]):
        turn.wording[:] = [*sources, _worded(flow, agent, turn, number, calls, ending)]
    round_: Round = turn.wording[-1]
    return round_


def _worded(
    flow: Flow, agent: Agent, turn: Turn, number: int, calls: Sequence[Call], ending: str
) -> Round:
    if not calls:
        complaint = f"Your reply could not be used: {turn.problem}. Reply again.{ending}"
        return Round(defuse(shorten(turn.text, 2000)), (), complaint)
    outcomes = []
    for index, call in enumerate(calls, 1):
        text, cut = tell(call, flow.tools.get(call.tool), f"{number + 1}.{index}")
        text += ending if index == len(turn.calls) else ""
        # The model may have made the name up, and servers refuse a history with an odd one.
        name = re.sub(r"[^\w-]", "_", call.tool[:64], flags=re.ASCII) or "_"
        outcomes.append(CallRecord(name, _shown_arguments(flow, agent, call), defuse(text), cut))
    return Round(defuse(turn.text), outcomes)


def brief(round_: Round, number: int) -> str:
    return "".join(
        f"\n{number + 1}.{index} {call.tool} {defuse(shorten(as_text(call.arguments), _BRIEF))}"
        f" gave: {shorten(call.result, _BRIEF)}"
        for index, call in enumerate(round_.outcomes, 1)
    )


def _pinned(task: TaskState, agent: Agent) -> Iterator[str]:
    yield request_of(task, agent)
    if task.loop.intent and task.loop.intent.intent is not None:
        yield f"The request, as understood: {defuse(as_text(task.loop.intent.intent))}"


def _condensed_once(flow: Flow, task: TaskState, agent: Agent) -> Sequence[str]:
    """Condensed turns are settled, so their text is kept with the layout, for as long as it is."""
    loop = task.loop
    if not loop.layout.briefed:
        return ()
    texts = loop.layout.texts
    if (remarks := (loop.limits_reset_at, loop.stopped_at, bool(loop.stopped))) not in texts:
        texts[remarks] = list(_condensed(flow, task, agent))
    return texts[remarks]


def _condensed(flow: Flow, task: TaskState, agent: Agent) -> Iterator[str]:
    layout = task.loop.layout
    if layout.briefed and builtins.TAKE_NOTE in agent.tools:
        calls = list(builtins.latest(task, builtins.TAKE_NOTE, layout.briefed))[:_NOTES]
        if notes := "".join(f"\n- {as_text(call.arguments.get('note'))}" for call in calls[::-1]):
            yield f"Your notes:{defuse(notes)}"
    for turn in task.loop.turns[: layout.briefed]:
        if turn.advice:
            yield defuse(f"A person said: {turn.advice}")
    if layout.dropped:
        summary = defuse(layout.summary or "These are no longer shown. Do not make them again.")
        yield f"Your first {layout.dropped} steps: {summary}"
        if writes := _dropped_writes(flow, task, agent)[-_WRITES:]:
            yield f"Among them you did this, which is done:{defuse(''.join(writes))}"
    numbers = range(layout.dropped, layout.briefed)
    if lines := "".join(brief(round_of(flow, task, agent, n), n) for n in numbers):
        yield f"Calls that you have made, in brief:{lines}"


def _dropped_writes(flow: Flow, task: TaskState, agent: Agent) -> list[str]:
    """A model that has forgotten a payment makes it again."""
    has_written = task.has_written or task.accepted.forked_from
    turns = task.loop.turns[: task.loop.layout.dropped] if has_written else ()
    return [
        f"\n- {call.tool} {shorten(as_text(_shown_arguments(flow, agent, call)), 100)}"
        for call in (task.calls[name] for turn in turns for name in turn.calls)
        if call.wrote and call.phase != "failed"
    ]


def _shown_arguments(flow: Flow, agent: Agent, call: Call) -> JsonObject:
    hidden = pinned(flow, agent, call.tool)
    return {name: value for name, value in call.arguments.items() if name not in hidden}
