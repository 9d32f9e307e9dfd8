"""What `decide` can ask for. An event is a decision to record; the rest is for a worker to do.

Work stays in the list for as long as it is wanted, so a worker starts what is new to it and
cancels what has gone.
"""

from typing import TypeAlias

from msgspec import Struct

from handrail.core.model.events import AnyEvent
from handrail.core.model.flow import Agent
from handrail.core.model.state import Call
from handrail.util.time import Instant


class AskModel(Struct, frozen=True):
    id: str
    agent: Agent
    for_intent: bool = False

    @property
    def model(self) -> str:
        intent = self.agent.intent
        return intent.model if intent and self.for_intent else self.agent.model


class Recall(Struct, frozen=True):
    id: str
    keep: int


class Invoke(Struct, frozen=True):
    id: str
    call: Call


class Wait(Struct, frozen=True):
    until: Instant | None
    reason: str | None = None  # None: for a person, as the open request says.
    line: str | None = None  # The gate that will call the task. `until` is then only a forecast.


Work: TypeAlias = AskModel | Recall | Invoke
Command: TypeAlias = AnyEvent | Work | Wait
