"""Chooses what to leave out of a prompt that is too long.

The choice is stored as a `Condensed` event. It says how many of
the oldest turns are shortened to one line per call (`briefed`) or left out (`dropped`). A turn is
always shortened or dropped as a whole, so that no call is parted from its result.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from handrail.core.model.events import Condensed
from handrail.core.model.flow import Agent, Flow
from handrail.core.model.state import TaskState
from handrail.llm import transcript
from handrail.util.json import encode

# A prompt is condensed to this fraction of what fits. Leaving room makes condensing rare, which
# matters because each time the server loses its cache of the prompt's prefix.
TARGET_FILL = 0.6
RECENT_TURNS = 2  # This many of the latest turns are condensed only as a last resort.


def condense(
    flow: Flow, task: TaskState, agent: Agent, size: int, fraction_that_fits: float
) -> Condensed | None:
    """Returns the event that makes the prompt smaller, or None if nothing more can be left out.

    `size` is the prompt's size in bytes. `fraction_that_fits` is the share of the prompt that fits
    in the model's context window.
    """
    chosen = None
    over_target = size * (1 - fraction_that_fits * TARGET_FILL)
    over_limit = size * (1 - fraction_that_fits)
    for condensed, saved, last_resort in _ways_to_condense(flow, task, agent):
        if chosen and (over_target <= 0 or (last_resort and over_limit <= 0)):
            break
        chosen = condensed
        over_target -= saved
        over_limit -= saved
    return chosen and replace(chosen, turn=task.next_turn)


def dropped_text(flow: Flow, task: TaskState, agent: Agent, condensed: Condensed) -> str:
    """Returns the text to summarise: a line for each call in the turns that are newly dropped."""
    numbers = range(task.loop.condensed.dropped, condensed.dropped)
    return "".join(
        transcript.format_brief(transcript.past_turn_of(flow, task, agent, n), n) for n in numbers
    )


def _ways_to_condense(
    flow: Flow, task: TaskState, agent: Agent
) -> Iterator[tuple[Condensed, int, bool]]:
    """Yields `Condensed` events, each of which leaves out more than the one before.

    Each comes with the bytes that it saves over the previous one, and with a flag that is True for
    a last resort, which condenses the latest `RECENT_TURNS` turns too.
    """
    condensed, count = task.loop.condensed, len(task.loop.turns)
    past_turns = {
        n: transcript.past_turn_of(flow, task, agent, n) for n in range(condensed.dropped, count)
    }
    brief_sizes = {
        n: len(transcript.format_brief(past_turn, n).encode())
        for n, past_turn in past_turns.items()
    }
    for last_resort, keep in ((False, RECENT_TURNS), (True, 0)):
        for n in range(condensed.briefed, count - keep):
            condensed = replace(condensed, briefed=n + 1)
            # The encoded struct stands in for the turn's text, whose size depends on the protocol.
            yield condensed, len(encode(past_turns[n])) - brief_sizes[n], last_resort
        for exchange in (task.history or ())[condensed.forgotten :]:
            condensed = replace(condensed, forgotten=condensed.forgotten + 1)
            yield condensed, len(encode(exchange)), last_resort
        for n in range(condensed.dropped, condensed.briefed):
            condensed = replace(condensed, dropped=n + 1)
            yield condensed, brief_sizes[n], last_resort
