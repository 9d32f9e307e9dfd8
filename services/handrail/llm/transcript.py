"""Builds the transcript: what a model is told about its task so far, in no particular protocol.

Between two `Condensed` events a transcript only grows at its end, so that servers can reuse their
cache of the prompt's prefix.
"""

import re
from collections.abc import Iterator, Sequence

from msgspec import Struct, field

from handrail.core.drivers import builtins
from handrail.core.drivers.agent import pinned
from handrail.core.drivers.interpolation import fill
from handrail.core.model.flow import Agent, Example, Flow
from handrail.core.model.state import Call, TaskState, Turn
from handrail.llm.results import format_call_result
from handrail.util.jinja import escape_tokens
from handrail.util.json import JsonObject, as_text
from handrail.util.text import shorten

_BRIEF_CHARS = 200
_MAX_NOTES = 20
_MAX_DROPPED_WRITES = 10
_REPEATED = "This told you nothing new. Do something different, or give your answer."
_WRAP_UP = (
    "You must stop now. Call no more tools. Give your best answer from what you know, "
    "and say what is still open."
)


# `condense` estimates a turn's size by encoding the next two structs as JSON. Do not change their
# encoded field names, because the length of those names affects how many turns are condensed.
class CallRecord(Struct, frozen=True):
    """Holds one earlier call and its result, as the model sees them."""

    tool: str
    arguments: JsonObject
    result: str
    truncated: bool = field(default=False, name="cut")


class PastTurn(Struct, frozen=True):
    """Holds one earlier turn: the model's text, and either its calls or why it was unusable."""

    text: str
    calls: Sequence[CallRecord] = field(default=(), name="outcomes")
    feedback: str | None = field(default=None, name="complaint")


class Transcript(Struct, frozen=True):
    """Holds the first user message, and the turns that are shown in full after it."""

    request: str
    past_turns: Sequence[PastTurn] = ()


def transcript_of_task(flow: Flow, task: TaskState, agent: Agent) -> Transcript:
    numbers = range(task.loop.condensed.briefed, len(task.loop.turns))
    past_turns = [past_turn_of(flow, task, agent, number) for number in numbers]
    parts = [
        *_request_and_intent(task, agent),
        *_cached_condensed_parts(flow, task, agent),
        agent.reminder,
    ]
    if not past_turns and task.loop.stopped:
        parts.append(_WRAP_UP)
    return Transcript("\n\n".join(filter(None, parts)), past_turns)


def transcript_of_example(example: Example) -> Transcript:
    past_turns = [
        PastTurn("", [CallRecord(c.tool, c.arguments, as_text(c.result))]) for c in example.calls
    ]
    return Transcript(as_text(example.input), past_turns)


def format_input(task: TaskState, agent: Agent) -> str:
    """Returns the agent's input, followed by the context that was submitted with the task."""
    facts = (f"Context from {fact.source}: {as_text(fact.data)}" for fact in task.accepted.context)
    return escape_tokens("\n\n".join([fill(agent.input, task), *facts]))


def past_turn_of(flow: Flow, task: TaskState, agent: Agent, number: int) -> PastTurn:
    """Returns the turn with this number, counted from 0, as the model sees it."""
    loop, turn = task.loop, task.loop.turns[number]
    remarks = (
        turn.repeat and _REPEATED,
        turn.advice and f"A person says: {turn.advice}",
        agent.reminder,
        loop.stopped and number + 1 == loop.stopped_at and _WRAP_UP,
    )
    # Append the remarks to the turn's last tool result, because some chat templates allow no user
    # message after a result.
    suffix = "".join([f"\n\n{remark}" for remark in remarks if remark])
    calls = [task.calls[name] for name in turn.calls]
    # Every later prompt repeats this turn, so its text is cached on the turn. The cache is a list
    # of the inputs that the text depends on, followed by the text.
    inputs = [flow, number, suffix, calls]
    if turn.prompt_cache[:-1] != inputs:
        turn.prompt_cache[:] = [*inputs, _render_turn(flow, agent, turn, number, calls, suffix)]
    past_turn: PastTurn = turn.prompt_cache[-1]
    return past_turn


def _render_turn(
    flow: Flow, agent: Agent, turn: Turn, number: int, calls: Sequence[Call], suffix: str
) -> PastTurn:
    if not calls:
        feedback = f"Your reply could not be used: {turn.problem}. Reply again.{suffix}"
        return PastTurn(escape_tokens(shorten(turn.text, 2000)), (), feedback)
    records = []
    for index, call in enumerate(calls, 1):
        text, truncated = format_call_result(
            call, flow.tools.get(call.tool), f"{number + 1}.{index}"
        )
        text += suffix if index == len(turn.calls) else ""
        # The model may have invented the name, and servers refuse a history with an invalid name.
        name = re.sub(r"[^\w-]", "_", call.tool[:64], flags=re.ASCII) or "_"
        records.append(
            CallRecord(name, _visible_arguments(flow, agent, call), escape_tokens(text), truncated)
        )
    return PastTurn(escape_tokens(turn.text), records)


def format_brief(past_turn: PastTurn, number: int) -> str:
    """Returns the condensed form of a turn, which has one line for each call."""
    return "".join(
        f"\n{number + 1}.{index} {call.tool}"
        f" {escape_tokens(shorten(as_text(call.arguments), _BRIEF_CHARS))}"
        f" gave: {shorten(call.result, _BRIEF_CHARS)}"
        for index, call in enumerate(past_turn.calls, 1)
    )


def _request_and_intent(task: TaskState, agent: Agent) -> Iterator[str]:
    """Yields the input and the intent, which are never condensed."""
    yield format_input(task, agent)
    if task.loop.intent and task.loop.intent.intent is not None:
        yield f"The request, as understood: {escape_tokens(as_text(task.loop.intent.intent))}"


def _cached_condensed_parts(flow: Flow, task: TaskState, agent: Agent) -> Sequence[str]:
    """Returns the text for the condensed turns. It is cached on the `Condensed` event."""
    loop = task.loop
    if not loop.condensed.briefed:
        return ()
    texts = loop.condensed.texts
    # The calls of condensed turns have ended, so only a remark about the agent's limits, such as
    # `_WRAP_UP`, can still change the text. The cache key is what those remarks depend on.
    key = (loop.limits_reset_at, loop.stopped_at, bool(loop.stopped))
    if key not in texts:
        texts[key] = list(_condensed_parts(flow, task, agent))
    return texts[key]


def _condensed_parts(flow: Flow, task: TaskState, agent: Agent) -> Iterator[str]:
    """Yields the prompt text that replaces the condensed turns.

    That is the model's notes, people's comments, a summary of the dropped turns and their writes,
    and one line for each remaining call.
    """
    condensed = task.loop.condensed
    if condensed.briefed and builtins.TAKE_NOTE in agent.tools:
        calls = list(builtins.latest(task, builtins.TAKE_NOTE, condensed.briefed))[:_MAX_NOTES]
        if notes := "".join(f"\n- {as_text(call.arguments.get('note'))}" for call in calls[::-1]):
            yield f"Your notes:{escape_tokens(notes)}"
    for turn in task.loop.turns[: condensed.briefed]:
        if turn.advice:
            yield escape_tokens(f"A person said: {turn.advice}")
    if condensed.dropped:
        summary = escape_tokens(
            condensed.summary or "These are no longer shown. Do not make them again."
        )
        yield f"Your first {condensed.dropped} steps: {summary}"
        if writes := _dropped_writes(flow, task, agent)[-_MAX_DROPPED_WRITES:]:
            yield f"Among them you did this, which is done:{escape_tokens(''.join(writes))}"
    numbers = range(condensed.dropped, condensed.briefed)
    if lines := "".join(format_brief(past_turn_of(flow, task, agent, n), n) for n in numbers):
        yield f"Calls that you have made, in brief:{lines}"


def _dropped_writes(flow: Flow, task: TaskState, agent: Agent) -> list[str]:
    """Lists the dropped turns' writes. The prompt keeps them, or the model might repeat them."""
    has_written = task.has_written or task.accepted.forked_from
    turns = task.loop.turns[: task.loop.condensed.dropped] if has_written else ()
    return [
        f"\n- {call.tool} {shorten(as_text(_visible_arguments(flow, agent, call)), 100)}"
        for call in (task.calls[name] for turn in turns for name in turn.calls)
        if call.wrote and call.phase != "failed"
    ]


def _visible_arguments(flow: Flow, agent: Agent, call: Call) -> JsonObject:
    """Returns the call's arguments without the pinned ones, which the model must not see."""
    hidden = pinned(flow, agent, call.tool)
    return {name: value for name, value in call.arguments.items() if name not in hidden}
