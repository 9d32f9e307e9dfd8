"""One task from start to rest: the fleet's loop, with a list for Redis and a clock that jumps."""

import asyncio
import time
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

import msgspec
from msgspec.structs import replace

from handrail.api.messages import Refusal, TaskMessage
from handrail.config import Project
from handrail.config.environment import ProjectEnvironment
from handrail.core.decide import advance
from handrail.core.fold import apply_all, replay
from handrail.core.model import events as ev
from handrail.core.model.commands import AskModel, Invoke, Wait, Work
from handrail.core.model.flow import SUBMITTER, AgentStep
from handrail.engine.auth import Access, Caller
from handrail.engine.submit.validate import accept
from handrail.executor import ResourcePool, ToolExecutor
from handrail.http_client import HttpClient
from handrail.judge import Sender, judge
from handrail.llm import Models
from handrail.llm.request import ModelRequest
from handrail.sdk.fields import millis
from handrail.sdk.routing import as_json
from handrail.testing.model import Reply, ScriptedModels, checked, spelled
from handrail.testing.people import ScriptedIntervention, moment, under_way
from handrail.testing.project import missing_from
from handrail.testing.result import Result
from handrail.testing.script import ScriptError
from handrail.testing.tools import StubbedExecutor, StubRegistry
from handrail.util.errors import suggest
from handrail.util.hashing import digest
from handrail.util.json import Json, encode
from handrail.util.time import Instant, to_instant

MOST_EVENTS = 10_000

_stored = msgspec.json.Decoder(list[ev.AnyEvent])


@dataclass(frozen=True, kw_only=True)
class Scenario:
    agent: str
    input: object
    model: Sequence[Reply] | Literal["real"] = ()
    tools: Mapping[str, object] = field(default_factory=dict)
    real: Collection[str] = ()
    people: Sequence[ScriptedIntervention] = ()
    context: Mapping[str, object] = field(default_factory=dict)
    history: Sequence[tuple[Json, Json]] = ()
    requester: str | None = None
    tenant: str | None = None
    role: str | None = None
    task_id: str | None = None
    dry_run: bool = False
    now: datetime | None = None


class ScenarioRunner:
    def __init__(self, project: Project, scenario: Scenario) -> None:
        """Raises ValueError for a scenario that does not fit the project."""
        self._project, self._scenario = project, scenario
        if scenario.now and scenario.now.tzinfo is None:
            raise ValueError("now: needs a time zone")
        self._now: Instant = to_instant(scenario.now) if scenario.now else int(time.time() * 1000)
        self._tenant = scenario.tenant or next(iter(project.tenants))
        self._environment = ProjectEnvironment(project)
        self._accept()
        self._stubs = StubRegistry(
            project, project.tenants[self._tenant], scenario.tools, scenario.real
        )
        self._script = None if scenario.model == "real" else checked(scenario.model)
        self._people = self._checked(scenario.people)
        self._deaf_until: Instant | None = None  # While someone's `wait` lasts.
        for name in self.models() if self._script is None else ():
            if lack := missing_from(project.models[name]):
                raise ValueError(f"the real model {name} needs {lack}, which is not set")

    def models(self) -> set[str]:
        """Those that the task may ask."""
        agents = [s.agent for s in self._flow.steps.values() if isinstance(s, AgentStep)]
        named = [
            n for a in agents for n in (a.model, a.summarize_with, a.intent and a.intent.model)
        ]
        for name in named:
            if name and (fallback := self._project.models[name].fallback) not in named:
                named.append(fallback)
        return {name for name in named if name}

    async def play(self) -> tuple[Result, list[str]]:
        """The task as far as it got, and where it parted from the script."""
        async with AsyncExitStack() as stack:
            http_client, pool, project = HttpClient(), ResourcePool(), self._project
            stack.push_async_callback(http_client.close)
            stack.push_async_callback(pool.close)
            executor = StubbedExecutor(project, http_client, lambda: self._now, pool, self._stubs)
            if self._script is None:
                models = Models(project.models, http_client)
            else:
                models = ScriptedModels(project.models, http_client, self._script)
            try:
                while await self._move(models, executor):
                    if len(self._journal) > MOST_EVENTS:
                        raise ScriptError(f"the task has not ended after {MOST_EVENTS} events")
                faults = list(self._unused())
            except ScriptError as error:
                faults = [str(error)]
        result = Result.of(self._flow, self._journal, self._now)
        return result, [result.masked(fault) for fault in faults]

    def _accept(self) -> None:
        given, project = self._scenario, self._project
        if self._tenant not in project.tenants:
            hint = suggest(self._tenant, project.tenants)
            raise ValueError(f"tenant: there is no {self._tenant!r}; {hint}")
        if given.role and given.role not in (roles := project.tenants[self._tenant].roles):
            raise ValueError(f"role: there is no {given.role!r}; {suggest(given.role, roles)}")
        body = {
            "agent": given.agent,
            "input": given.input,
            "context": [{"source": source, "data": data} for source, data in given.context.items()],
            "requester": given.requester,
            "conversation_id": "test" if given.history else None,
            "dry_run": given.dry_run,
        }
        try:
            msg = TaskMessage.read(encode(as_json(body)))
            program, accepted = accept(
                project, self._tenant, given.task_id or "test", msg, self._now, role=given.role
            )
            if given.history:
                program.conversation_idle()
        except Refusal as refusal:
            raise ValueError(refusal.detail) from None
        # Back-off's jitter comes from the run id. So do keys, which a real service must see once.
        accepted = accepted if given.real else replace(accepted, run_id=digest("test"))
        self._flow, self._journal = program.flow, _stored.decode(encode([accepted]))
        self._task = replay(self._journal)

    def _checked(self, people: Sequence[ScriptedIntervention]) -> deque[ScriptedIntervention]:
        if isinstance(people, ScriptedIntervention | str):
            raise ValueError("people: must be a list, such as [approve()]")
        for number, act in enumerate(people):
            if not isinstance(act, ScriptedIntervention):
                raise ValueError(f"people.{number}: write approve(), reject() or the like")
            named = (act.during or "").partition(".")[0]
            known = {*self._flow.steps, *self._flow.tools}
            if named and not named.isdigit() and named not in known:  # Moments start with a number.
                raise ValueError(
                    f"people.{number}.during: {named!r} is no step or tool; {suggest(named, known)}"
                )
        return deque(people)

    async def _move(self, models: Models, executor: ToolExecutor) -> bool:
        """False once the task has ended, or waits for a person who is not in the script."""
        if self._people and self._people[0].during == moment(self._task):
            self._intervene(self._people[0])  # As before a worker has taken the task up.
            return True
        plan = advance(self._flow, self._task, self._now, self._environment)
        self._commit(plan.events)
        if self._task.finished and self._deaf_until:
            self._stop_waiting()
        act = self._people[0] if self._people else None
        if self._task.finished:
            if not (act and act.refused):
                return False
            self._intervene(act)
        elif act and act.during and act.during in under_way(self._task):
            self._intervene(act)
        elif plan.work:
            # The rest stays wanted, and has its turn in a fixed order.
            self._commit([ev.stamp(await self._perform(plan.work[0], models, executor), self._now)])
        elif plan.wait and plan.wait.reason:
            await self._skip(plan.wait)
        elif act is None or act.during:
            return False
        elif act.do in ("wait", "silence"):
            self._stay_silent(act, plan.wait.until if plan.wait else None)
        else:
            self._intervene(act)
        return True

    def _commit(self, events: Sequence[ev.AnyEvent]) -> None:
        stored = _stored.decode(encode(events))  # So that no stub's object is shared with the task.
        self._journal += stored
        self._task = apply_all(self._task, stored)

    async def _perform(self, work: Work, models: Models, executor: ToolExecutor) -> ev.AnyEvent:
        if isinstance(work, AskModel):
            return await models.answer(ModelRequest(self._flow, self._task, work, self._project))
        if isinstance(work, Invoke):
            return await executor.invoke(self._flow, self._task, work.call)
        earlier = self._scenario.history[-work.keep :]
        return ev.Recalled(tuple(ev.Exchange(*as_json(exchange)) for exchange in earlier))

    async def _skip(self, wait: Wait) -> None:
        assert wait.until
        failures = self._task.loop.failures
        if failures and not failures[-1].charged:  # A real server has asked to be left alone.
            await asyncio.sleep((wait.until - self._now) / 1000)
        self._now = wait.until

    def _stay_silent(self, act: ScriptedIntervention, due: Instant | None) -> None:
        if self._deaf_until is None:
            request = self._task.request
            assert request
            self._deaf_until = (
                self._now + millis(act.duration) if act.duration else request.expires_at
            )
            if self._deaf_until is None:
                raise ScriptError(f"this {request.kind} never expires, so silence would never end")
        self._now = max(self._now, min(self._deaf_until, due or self._deaf_until))
        if self._now >= self._deaf_until:
            self._stop_waiting()

    def _stop_waiting(self) -> None:
        self._people.popleft()
        self._deaf_until = None

    def _intervene(self, act: ScriptedIntervention) -> None:
        request = self._task.request
        number = str(len(self._task.verdicts) + 1)
        msg = act.message(number, request.id if request else None)
        ruling = judge(self._flow, self._task, msg, self._sender(act), self._now, self._environment)
        self._commit(ruling.events)
        self._people.popleft()
        verdict = ruling.verdict
        if verdict.reason != act.refused:
            got = "applied" if verdict else f"refused as {verdict.reason} ({verdict.detail})"
            meant = f", and was to be refused as {act.refused}" if act.refused else ""
            raise ScriptError(f"{act.do} was {got}{meant}")

    def _sender(self, act: ScriptedIntervention) -> Sender:
        access, request = Access(self._project.tenants, None), self._task.request
        if act.do == "answer" and not act.by and request and SUBMITTER in request.approvers:
            # As on a fleet, where an answer from someone who is no approver ends a waiver.
            return Sender(
                name="submitter",
                standing="submitter",
                channel="test",
                sent_by=self._now,
                may_read=True,
            )
        approvals = (
            len(self._task.calls[request.call].approved_by) if request and request.call else 0
        )
        if act.do == "override":
            approvals = len(self._task.skip_votes)
        anyone = f"tester{approvals + 1}" if approvals else "tester"
        caller = Caller(self._tenant, anyone, "system" if act.by else "developer")
        return access.sender(access.speaking_for(caller, act.by), "test", None, self._now)

    def _unused(self) -> Iterator[str]:
        left = [f"the model never {spelled(reply)}" for reply in self._script or ()]
        left += (
            f"nobody got to {act.do}{f' during {act.during}' if act.during else ''}"
            for act in self._people
        )
        left += self._stubs.unused()
        if left and (request := self._task.request):
            choices = " or ".join(request.decisions)
            yield f"the task waits for a person to {choices}, which `people` does not do"
        elif left:
            yield "the task ended before the script did"
        yield from (f"  unused: {line}" for line in left)
