"""Defines what the dispatcher needs from its surroundings.

A worker implements these interfaces with Redis, and the test kit with stand-ins that do nothing.
"""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias, TypeVar

from handrail.config import Tenant
from handrail.core.model import events as ev
from handrail.core.model.commands import Wait
from handrail.core.model.flow import Flow
from handrail.core.model.state import Call
from handrail.sdk import Breaker, Tool
from handrail.util.time import Instant

Job: TypeAlias = Callable[[], Awaitable[ev.AnyEvent]]
"""Performs one piece of work, and returns the event that records its outcome."""


def job_returning(outcome: ev.AnyEvent) -> Job:
    """Returns a job for work whose outcome is already known."""

    async def job() -> ev.AnyEvent:
        return outcome

    return job


@dataclass(frozen=True, slots=True)
class LimitRequest:
    """Describes a tool call or a model request to the limiter."""

    kind: Literal["tool", "model"]
    name: str
    breaker: Breaker
    tokens: int = 0  # The most tokens that a model request can use.
    cost: float = 0
    writes: bool = False
    has_fallback: bool = False  # If True, an open breaker denies the call instead of delaying it.
    deadline: Instant | None = None  # The latest time to wake the task from a wait queue.


@dataclass(frozen=True, slots=True)
class Denied:
    """Says that the limiter will not let a call run, and that the task should not wait for it."""

    reason: str


BREAKER_OPEN = Denied("its breaker is open")

Admission: TypeAlias = Job | Wait | Denied
"""The limiter's answer: the job to start, what to wait for, or why the call will not run."""


class Handle(Protocol):
    """Identifies a task. The dispatcher reads only `flow`, and passes the handle on unchanged."""

    @property
    def flow(self) -> Flow: ...


H_contra = TypeVar("H_contra", bound=Handle, contravariant=True)


class CallLimiter(Protocol[H_contra]):
    """Decides whether a call may start now."""

    def admit(
        self, handle: H_contra, tenant: Tenant, work_id: str, request: LimitRequest, job: Job
    ) -> Admission:
        """Checks a call against pauses, quotas, budgets and its breaker."""

    def unless_paused(self, handle: H_contra, job: Job, writes: bool) -> Job | Wait:
        """Checks a call against pauses only."""


class ReadCache(Protocol[H_contra]):
    """Serves the reads of tools that have a `cache`."""

    async def prepare(
        self,
        handle: H_contra,
        tenant: Tenant,
        tool: Tool,
        call: Call,
        request: LimitRequest,
        admit: Callable[[LimitRequest], Admission],
    ) -> Admission:
        """Returns a job that gives a cached result, or else the answer of `admit(request)`."""


class Drafts(Protocol[H_contra]):
    """Shows a model's answer to a task's watchers while the model is writing it."""

    def is_watched(self, handle: H_contra) -> bool: ...

    def open(self, handle: H_contra) -> AbstractContextManager[Callable[[str], None]]:
        """Returns a context that provides a function to call with the whole text so far."""
