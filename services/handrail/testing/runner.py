"""Runs one scripted task with the fleet's own engine and the worker's own dispatcher.

The journal is a list in memory, work is performed one piece at a time, and the clock jumps over
every wait.
"""

import asyncio
import time
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Literal

import msgspec
from msgspec.structs import replace

from handrail.api.messages import Refusal, TaskMessage
from handrail.config import Project
from handrail.config.environment import ProjectEnvironment
from handrail.core.decide import advance
from handrail.core.fold import apply_all, replay
from handrail.core.model import events as ev
from handrail.core.model.commands import Wait
from handrail.core.model.flow import SUBMITTER, AgentStep
from handrail.engine.auth import Access, Caller
from handrail.engine.submit.validate import validate_task
from handrail.judge import Sender, judge
from handrail.llm import Models
from handrail.sdk.fields import millis
from handrail.sdk.routing import as_json
from handrail.testing.model import Reply, ScriptedModels, describe_reply, validate_replies
from handrail.testing.offline import NoCache, NoDrafts, NoLimits, OfflineHandle
from handrail.testing.people import ScriptedIntervention, progress_marker, under_way
from handrail.testing.project import unset_variable
from handrail.testing.result import Result
from handrail.testing.script import ScriptError
from handrail.testing.tools import StubbedExecutor, StubRegistry
from handrail.util.errors import suggest
from handrail.util.hashing import digest
from handrail.util.json import Json, encode
from handrail.util.time import Instant, to_instant
from handrail.worker.dispatcher import Dispatcher

MAX_EVENTS = 10_000

_event_decoder = msgspec.json.Decoder(list[ev.AnyEvent])


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """Holds a task's submission and its script. `RunOptions` describes the fields."""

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
    """Runs one scenario, once."""

    def __init__(self, project: Project, scenario: Scenario) -> None:
        """Accepts the task. Raises ValueError if the scenario does not fit the project."""
        self._project = project
        self._scenario = scenario
        if scenario.now and scenario.now.tzinfo is None:
            raise ValueError("now: needs a time zone")
        self._now: Instant = to_instant(scenario.now) if scenario.now else int(time.time() * 1000)
        self._tenant = scenario.tenant or next(iter(project.tenants))
        self._environment = ProjectEnvironment(project)
        self._accept()
        self._stubs = StubRegistry(
            project, project.tenants[self._tenant], scenario.tools, scenario.real
        )
        self._replies = None if scenario.model == "real" else validate_replies(scenario.model)
        self._people = self._validate_people(scenario.people)
        self._silent_until: Instant | None = None  # The end of the current `wait` or `silence`.
        if self._replies is None:
            for name in self.model_names():
                if variable := unset_variable(project.models[name]):
                    raise ValueError(f"the real model {name} needs {variable}, which is not set")

    def model_names(self) -> set[str]:
        """Returns the names of the models that the task may ask, including their fallbacks."""
        agents = [s.agent for s in self._flow.steps.values() if isinstance(s, AgentStep)]
        names = [
            name
            for agent in agents
            for name in (agent.model, agent.summarize_with, agent.intent and agent.intent.model)
        ]
        for name in names:  # The loop also visits the fallbacks that it appends.
            if name and (fallback := self._project.models[name].fallback) not in names:
                names.append(fallback)
        return {name for name in names if name}

    async def run(self) -> tuple[Result, list[str]]:
        """Returns the task as far as it got, and the ways in which it departed from the script."""
        dispatcher = self._make_dispatcher()
        try:
            while await self._advance(dispatcher):
                if len(self._journal) > MAX_EVENTS:
                    raise ScriptError(f"the task has not ended after {MAX_EVENTS} events")
            problems = list(self._describe_unused())
        except ScriptError as error:
            problems = [str(error)]
        finally:
            await dispatcher.close()
        result = Result.of(self._flow, self._journal, self._now)
        return result, [result.masked(problem) for problem in problems]

    def _make_dispatcher(self) -> Dispatcher[OfflineHandle]:
        replies = self._replies
        return Dispatcher(
            current_project=lambda: self._project,
            now=lambda: self._now,
            limiter=NoLimits(),
            cache=NoCache(),
            drafts=NoDrafts(),
            recall=self._recall,
            make_models=Models if replies is None else partial(ScriptedModels, replies=replies),
            make_executor=partial(StubbedExecutor, stubs=self._stubs),
        )

    async def _recall(self, handle: OfflineHandle, count: int) -> tuple[ev.Exchange, ...]:
        recent = self._scenario.history[-count:]
        return tuple(ev.Exchange(*as_json(exchange)) for exchange in recent)

    def _accept(self) -> None:
        """Validates the submission as intake would, and starts the journal."""
        scenario, project = self._scenario, self._project
        if self._tenant not in project.tenants:
            hint = suggest(self._tenant, project.tenants)
            raise ValueError(f"tenant: there is no {self._tenant!r}; {hint}")
        role, roles = scenario.role, project.tenants[self._tenant].roles
        if role and role not in roles:
            raise ValueError(f"role: there is no {role!r}; {suggest(role, roles)}")
        body = {
            "agent": scenario.agent,
            "input": scenario.input,
            "context": [{"source": name, "data": data} for name, data in scenario.context.items()],
            "requester": scenario.requester,
            "conversation_id": "test" if scenario.history else None,
            "dry_run": scenario.dry_run,
        }
        try:
            message = TaskMessage.read(encode(as_json(body)))
            program, accepted = validate_task(
                project, self._tenant, scenario.task_id or "test", message, self._now, role=role
            )
            if scenario.history:
                program.conversation_idle()  # Raises Refusal for a workflow, which has no history.
        except Refusal as refusal:
            raise ValueError(refusal.detail) from None
        # A fixed run id makes the jitter of retries repeatable. But idempotency keys are also
        # derived from it, so it stays random if any tool is listed in `real`: the tool's server
        # must not get the same keys from different runs.
        if not scenario.real:
            accepted = replace(accepted, run_id=digest("test"))
        self._flow = program.flow
        self._journal = _event_decoder.decode(encode([accepted]))
        self._task = replay(self._journal)

    def _validate_people(
        self, people: Sequence[ScriptedIntervention]
    ) -> deque[ScriptedIntervention]:
        if isinstance(people, ScriptedIntervention | str):
            raise ValueError("people: must be a list, such as [approve()]")
        known = {*self._flow.steps, *self._flow.tools}
        for index, act in enumerate(people):
            if not isinstance(act, ScriptedIntervention):
                raise ValueError(f"people.{index}: write approve(), reject() or the like")
            name = (act.during or "").partition(".")[0]
            # A `during` that `handrail record` wrote is not checked. It comes from
            # `progress_marker`, and has only digits before its first dot.
            if name and not name.isdigit() and name not in known:
                raise ValueError(
                    f"people.{index}.during: {name!r} names no step or tool; {suggest(name, known)}"
                )
        return deque(people)

    async def _advance(self, dispatcher: Dispatcher[OfflineHandle]) -> bool:
        """Makes the next thing happen: an intervention, one job, or a jump of the clock.

        Returns False once the task has ended, or waits for a person who is not in the script.
        """
        if self._people and self._people[0].during == progress_marker(self._task):
            # In the recorded task, this intervention arrived before the worker's next decision.
            self._intervene(self._people[0])
            return True
        wanted = advance(self._flow, self._task, self._now, self._environment)
        plan, jobs = await dispatcher.prepare(OfflineHandle(self._flow), self._task, wanted)
        self._commit(plan.events)
        if self._task.finished and self._silent_until:
            self._end_silence()
        act = self._people[0] if self._people else None
        if self._task.finished:
            if not (act and act.refused):
                return False
            self._intervene(act)
        elif act and act.during and act.during in under_way(self._task):
            self._intervene(act)
        elif plan.work:
            # Only the first job runs, so the order is fixed. The next plan asks for the rest again.
            outcome = await jobs[plan.work[0].id]()
            self._commit([ev.stamp(outcome, self._now)])
        elif wanted.work:
            # The work needs a tool, a model or the like that this project lacks. A fleet would wait
            # for a worker that has it, but a test has no other worker.
            assert plan.wait
            raise ScriptError(f"the task would wait for {plan.wait.reason}")
        elif plan.wait and plan.wait.reason:
            await self._skip_wait(plan.wait)
        elif act is None or act.during:
            return False
        elif act.do in ("wait", "silence"):
            self._stay_silent(act, plan.wait.until if plan.wait else None)
        else:
            self._intervene(act)
        return True

    def _commit(self, events: Sequence[ev.AnyEvent]) -> None:
        # The events are copied through JSON, as in Redis, so the task shares no object with a stub.
        stored = _event_decoder.decode(encode(events))
        self._journal += stored
        self._task = apply_all(self._task, stored)

    async def _skip_wait(self, wait: Wait) -> None:
        assert wait.until
        failures = self._task.loop.failures
        if failures and not failures[-1].charged:
            # A real model server has asked for this delay, so the time must really pass.
            await asyncio.sleep((wait.until - self._now) / 1000)
        self._now = wait.until

    def _stay_silent(self, act: ScriptedIntervention, next_timer: Instant | None) -> None:
        """Moves the clock to the end of a `wait` or `silence`, or to `next_timer` if sooner."""
        if self._silent_until is None:
            request = self._task.request
            assert request
            self._silent_until = (
                self._now + millis(act.duration) if act.duration else request.expires_at
            )
            if self._silent_until is None:
                raise ScriptError(f"this {request.kind} never expires, so silence would never end")
        self._now = max(self._now, min(self._silent_until, next_timer or self._silent_until))
        if self._now >= self._silent_until:
            self._end_silence()

    def _end_silence(self) -> None:
        self._people.popleft()
        self._silent_until = None

    def _intervene(self, act: ScriptedIntervention) -> None:
        """Applies the next act. Raises ScriptError if its verdict is not the expected one."""
        request = self._task.request
        intervention_id = str(len(self._task.verdicts) + 1)
        message = act.message(intervention_id, request.id if request else None)
        sender = self._sender(act)
        ruling = judge(self._flow, self._task, message, sender, self._now, self._environment)
        self._commit(ruling.events)
        self._people.popleft()
        verdict = ruling.verdict
        if verdict.reason != act.refused:
            actual = "applied" if verdict else f"refused as {verdict.reason} ({verdict.detail})"
            expected = f", and was to be refused as {act.refused}" if act.refused else ""
            raise ScriptError(f"{act.do} was {actual}{expected}")

    def _sender(self, act: ScriptedIntervention) -> Sender:
        """Returns the person whom the act names, or by default one who may decide anything."""
        request = self._task.request
        if act.do == "answer" and not act.by and request and SUBMITTER in request.approvers:
            # The submitter answers, as on a fleet, and not the default sender below. The difference
            # matters, because an answer from someone who is not an approver can cancel a waiver.
            return Sender(
                name="submitter",
                standing="submitter",
                channel="test",
                sent_before=self._now,
                may_read=True,
            )
        if act.do == "override":
            votes = len(self._task.skip_votes)
        elif request and request.call:
            votes = len(self._task.calls[request.call].approved_by)
        else:
            votes = 0
        # Each vote needs a different person: tester, tester2, tester3.
        default_name = f"tester{votes + 1}" if votes else "tester"
        caller = Caller(self._tenant, default_name, "system" if act.by else "developer")
        access = Access(self._project.tenants, None)
        return access.sender(access.speaking_for(caller, act.by), "test", None, self._now)

    def _describe_unused(self) -> Iterator[str]:
        """Yields the lines of an error about the parts of the script that were never reached."""
        unused = [f"the model never {describe_reply(reply)}" for reply in self._replies or ()]
        for act in self._people:
            during = f" during {act.during}" if act.during else ""
            unused.append(f"nobody got to {act.do}{during}")
        unused += self._stubs.unused()
        if unused and (request := self._task.request):
            choices = " or ".join(request.decisions)
            yield f"the task waits for a person to {choices}, which `people` does not do"
        elif unused:
            yield "the task ended before the script did"
        yield from (f"  unused: {line}" for line in unused)
