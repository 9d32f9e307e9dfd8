"""Holds the result of a task under test, for the test's assertions."""

from collections.abc import Sequence
from datetime import timedelta
from functools import cached_property
from typing import Self

import msgspec
from pydantic import PrivateAttr

from handrail.api.responses import TaskView
from handrail.api.views import view
from handrail.core.fold import replay
from handrail.core.masking import Mask
from handrail.core.model import events as ev
from handrail.core.model.flow import Flow
from handrail.core.model.state import TaskState
from handrail.llm import replay_prompts
from handrail.testing import format_journal
from handrail.testing.script import ScriptedCall
from handrail.util.json import Json, JsonObject
from handrail.util.time import Instant


def call_name(tool: str, role: str) -> str:
    """Returns the name by which tests refer to a tool or its companion: `pay`, `pay.undo`."""
    return tool if role == "tool" else f"{tool}.{role}"


def attempts(journal: Sequence[ev.AnyEvent], *, writes: bool = False) -> list[ScriptedCall]:
    """Returns every attempt of a tool or a companion; with `writes`, only of writes and undos."""
    calls = replay(journal).calls
    started = (e for e in journal if isinstance(e, ev.CallStarted) and (e.key or not writes))
    made = (calls[event.call] for event in started)
    return [ScriptedCall(call_name(c.tool, c.role), c.arguments) for c in made if c.role != "rule"]


def steps(journal: Sequence[ev.AnyEvent]) -> list[str]:
    """Returns the steps that the task visited, without the visits that a rewind took back."""
    task = replay(journal)
    return [visit.step for visit in (*task.past, task.visit)]


class Result(TaskView, frozen=True):
    """Adds a task's history to the view that a client would get. Printing it shows the journal."""

    _flow: Flow = PrivateAttr()
    _journal: Sequence[ev.AnyEvent] = PrivateAttr()
    _now: Instant = PrivateAttr()

    @classmethod
    def of(cls, flow: Flow, journal: Sequence[ev.AnyEvent], now: Instant) -> Self:
        task = replay(journal)
        task_view = view(task, task.finished.ending.status if task.finished else "waiting")
        result = cls(**dict(task_view))
        result._flow = flow
        result._journal = journal
        result._now = now
        return result

    @property
    def calls(self) -> list[ScriptedCall]:
        """Returns every attempt of a tool or a companion, as (name, arguments)."""
        return attempts(self._journal)

    @property
    def writes(self) -> list[ScriptedCall]:
        """Returns every attempt of a write or an undo, as (name, arguments)."""
        return attempts(self._journal, writes=True)

    @property
    def asked(self) -> list[ScriptedCall]:
        """Returns every call that the model or a step asked for, even if it never ran."""
        wanted = (
            call for call in self._task.calls.values() if call.role not in ("rule", "question")
        )
        return [ScriptedCall(call_name(call.tool, call.role), call.arguments) for call in wanted]

    @property
    def steps(self) -> list[str]:
        """Returns the path through a workflow, without the visits that a rewind took back."""
        return steps(self._journal)

    @property
    def state(self) -> JsonObject:
        return self._task.values.data

    @property
    def raw_output(self) -> Json:
        """Returns `output` with no sensitive value masked."""
        return self._task.finished.ending.output if self._task.finished else None

    @property
    def elapsed(self) -> timedelta:
        """Returns the total length of the waits that the clock skipped."""
        return timedelta(milliseconds=self._now - self._task.accepted.at)

    @property
    def turns(self) -> int:
        return len(self._replies)

    @property
    def tokens(self) -> int:
        return sum(reply.prompt_tokens + reply.completion_tokens for reply in self._replies)

    @property
    def prompts(self) -> list[JsonObject]:
        """Returns what the model saw at each turn: `messages` and `tools`."""
        return list(replay_prompts(self._flow, self._journal))

    @property
    def events(self) -> list[JsonObject]:
        """Returns the journal, masked as the API gives it."""
        events: list[JsonObject] = [self.masked(event) for event in self._unmasked_events]
        return events

    def masked(self, value: Json) -> Json:
        """Returns the value with the task's sensitive values hidden."""
        return self._mask.hide(value)

    def failure_message(self, problems: Sequence[str]) -> str:
        """Returns the text of a ScriptError: the problems, and then the journal."""
        return "\n".join([*problems, "", str(self)])

    def __str__(self) -> str:
        return format_journal.tell(msgspec.convert(self.events, list[ev.AnyEvent]))

    def __repr__(self) -> str:
        return f"<task of {self.agent}: {self.status}>"

    @cached_property
    def _task(self) -> TaskState:
        return replay(self._journal)

    @cached_property
    def _unmasked_events(self) -> list[JsonObject]:
        plain: list[JsonObject] = msgspec.json.decode(msgspec.json.encode(self._journal))
        return plain

    @cached_property
    def _mask(self) -> Mask:
        mask = Mask(self._task.accepted.sensitive)
        mask.learn(self._unmasked_events)
        return mask

    @property
    def _replies(self) -> list[ev.ModelReplied]:
        return [event for event in self._journal if isinstance(event, ev.ModelReplied)]
