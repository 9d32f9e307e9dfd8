"""Defines the commands that `decide` returns: events to record, work to do, and waits.

`decide` returns a piece of work again, under the same `id`, for as long as the work is needed. A
worker starts the ids that it has not seen, and cancels those that are no longer returned.
"""

from typing import TypeAlias

from msgspec import Struct

from handrail.core.model.events import AnyEvent
from handrail.core.model.flow import Agent
from handrail.core.model.state import Call
from handrail.util.time import Instant


class AskModel(Struct, frozen=True):
    """Asks the worker to get the agent's next turn from its model."""

    id: str
    agent: Agent
    for_intent: bool = False  # The model is to classify the input instead of taking a turn.

    @property
    def model(self) -> str:
        intent = self.agent.intent
        return intent.model if intent and self.for_intent else self.agent.model


class Recall(Struct, frozen=True):
    """Asks the worker to load the last `keep` exchanges of the task's conversation."""

    id: str
    keep: int


class Invoke(Struct, frozen=True):
    """Asks the worker to run the call's current attempt."""

    id: str
    call: Call


class Wait(Struct, frozen=True):
    """Says that the task, or one of its calls, cannot go on yet."""

    until: Instant | None  # None means that the wait has no time limit.
    reason: str | None = None  # None means that the task waits for a person to decide its request.
    # The gate in whose wait queue the task is parked. The gate wakes the task when it has room,
    # so `until` is then only an estimate.
    gate: str | None = None


Work: TypeAlias = AskModel | Recall | Invoke
Command: TypeAlias = AnyEvent | Work | Wait
