"""Chooses what to give up when a prompt is too long. A turn goes whole, calls and results."""

from collections.abc import Iterator

from msgspec.structs import replace

from handrail.core.model.events import Condensed
from handrail.core.model.flow import Agent, Flow
from handrail.core.model.state import TaskState
from handrail.llm import transcript
from handrail.util.json import encode

# Well under what fits, because each condensing costs the server its cached prefix.
FILL = 0.6
RECENT = 2


def condense(
    flow: Flow, task: TaskState, agent: Agent, size: int, share: float
) -> Condensed | None:
    """A smaller layout, if there is one, for a prompt of `size` bytes of which `share` fits."""
    chosen = None
    excess = size * (1 - share * FILL)
    must_save = size * (1 - share)
    for layout, saved, last_resort in _ever_smaller(flow, task, agent):
        if chosen and (excess <= 0 or (last_resort and must_save <= 0)):
            break
        chosen, excess, must_save = layout, excess - saved, must_save - saved
    return chosen and replace(chosen, turn=task.next_turn)


def dropped_text(flow: Flow, task: TaskState, agent: Agent, layout: Condensed) -> str:
    """What a new layout no longer shows."""
    numbers = range(task.loop.layout.dropped, layout.dropped)
    return "".join(transcript.brief(transcript.round_of(flow, task, agent, n), n) for n in numbers)


def _ever_smaller(
    flow: Flow, task: TaskState, agent: Agent
) -> Iterator[tuple[Condensed, int, bool]]:
    """Layouts, each with the bytes that it saves, and whether it touches what is recent."""
    layout, count = task.loop.layout, len(task.loop.turns)
    rounds = {n: transcript.round_of(flow, task, agent, n) for n in range(layout.dropped, count)}
    briefs = {n: len(transcript.brief(round_, n).encode()) for n, round_ in rounds.items()}
    for last_resort, keep in ((False, RECENT), (True, 0)):
        for n in range(layout.briefed, count - keep):
            layout = replace(layout, briefed=n + 1)
            yield layout, len(encode(rounds[n])) - briefs[n], last_resort
        for exchange in (task.history or ())[layout.forgotten :]:
            layout = replace(layout, forgotten=layout.forgotten + 1)
            yield layout, len(encode(exchange)), last_resort
        for n in range(layout.dropped, layout.briefed):
            layout = replace(layout, dropped=n + 1)
            yield layout, briefs[n], last_resort
