"""Turns the work that `decide` asks for into jobs, or says what the work must wait for.

Everything that happens between deciding on a call and making it is here, and both the worker and
the test kit go through it. A new kind of work is added in `Dispatcher._prepare`.
"""

import dataclasses
from collections.abc import Awaitable, Callable, Container, Mapping
from functools import partial
from typing import Generic, TypeVar

from msgspec.structs import replace

from handrail.config import Model, Project, Tenant
from handrail.core.calls.machine import retries_end
from handrail.core.decide import Plan, hold_back
from handrail.core.drivers.workflow import answer_is_output, has_fallback
from handrail.core.model import events as ev
from handrail.core.model.commands import AskModel, Invoke, Recall, Wait, Work
from handrail.core.model.state import Call, TaskState
from handrail.executor import ResourcePool, ToolExecutor
from handrail.http_client import HttpClient
from handrail.llm import Models
from handrail.llm.request import ModelRequest
from handrail.telemetry import steps
from handrail.util.time import Instant, Millis
from handrail.worker.interfaces import (
    BREAKER_OPEN,
    CallLimiter,
    Denied,
    Drafts,
    Handle,
    Job,
    LimitRequest,
    ReadCache,
    job_returning,
)

# How long a task is parked when this worker lacks something that it needs, such as a tool or a
# model. Another worker may have it.
OTHER_WORKER_DELAY: Millis = 2_000

H = TypeVar("H", bound=Handle)


class Dispatcher(Generic[H]):
    """Prepares jobs for any number of tasks, and owns the connections that the jobs use."""

    def __init__(
        self,
        *,
        current_project: Callable[[], Project],
        now: Callable[[], Instant],
        limiter: CallLimiter[H],
        cache: ReadCache[H],
        drafts: Drafts[H],
        recall: Callable[[H, int], Awaitable[tuple[ev.Exchange, ...]]],
        make_models: Callable[[Mapping[str, Model], HttpClient], Models] = Models,
        make_executor: Callable[
            [Project, HttpClient, Callable[[], Instant], ResourcePool], ToolExecutor
        ] = ToolExecutor,
    ) -> None:
        """`recall(handle, n)` returns the last `n` exchanges of the task's conversation."""
        self._current_project = current_project
        self._now = now
        self._limiter = limiter
        self._cache = cache
        self._drafts = drafts
        self._recall = recall
        self._make_models = make_models
        self._make_executor = make_executor
        self._http_client = HttpClient()
        self._pool = ResourcePool()
        self._project = current_project()
        self._models = make_models(self._project.models, self._http_client)
        self._executors: dict[int, ToolExecutor] = {}  # The key is the id() of a project.

    async def prepare(
        self,
        handle: H,
        before: TaskState,
        plan: Plan,
        *,
        running: Container[str] = (),
        may_start: bool = True,
    ) -> tuple[Plan, dict[str, Job]]:
        """Returns the plan to commit, and the jobs to start after the commit, by work id.

        `before` is the state that `plan` was made from. Work whose id is in `running` needs no new
        job. Work that cannot start now is taken out of the plan, and so is all new work that comes
        after it.
        """
        new_work = [work for work in plan.work if work.id not in running]
        jobs: dict[str, Job] = {}
        wait = None
        for work in new_work if may_start else ():
            job = await self._prepare(handle, plan.task, work)
            if isinstance(job, Wait):
                wait = job
                break
            jobs[work.id] = steps.traced(job, work, plan.task)
        if len(jobs) == len(new_work):
            return plan, jobs
        postponed = [work for work in new_work if work.id not in jobs]
        return hold_back(plan, before, postponed, wait), jobs

    async def close(self) -> None:
        await self._pool.close()
        await self._http_client.close()

    async def _prepare(self, handle: H, task: TaskState, work: Work) -> Job | Wait:
        """Prepares one piece of work. `task` is the state as it will be after the commit."""
        if (project := self._current_project()) is not self._project:
            self._switch_to(project)
        if isinstance(work, Recall):
            return partial(self._recall_history, handle, work.keep)
        tenant = project.tenants.get(task.accepted.tenant)
        project = project.of(task.accepted.tenant)
        if isinstance(work, AskModel):
            missing = project.lacks(handle.flow, "model", work.model)
        else:
            call = work.call
            arguments = task.calls[call.of].arguments if call.of else call.arguments
            missing = project.lacks(handle.flow, call.role, call.tool, arguments)
        if tenant is None or missing:
            missing = missing or f"tenant {task.accepted.tenant}"
            return Wait(self._now() + OTHER_WORKER_DELAY, f"a worker that has {missing}")
        if isinstance(work, AskModel):
            return self._prepare_model(handle, task, work, tenant)
        job = partial(self._executor_for(project).invoke, handle.flow, task, work.call)
        # Only a tool's own call goes through quotas and budgets, because they must not keep an
        # effect from being undone or reconciled.
        if work.call.role == "undo":
            return self._limiter.unless_paused(handle, job, writes=True)
        if work.call.role != "tool":
            return job
        return await self._prepare_tool(handle, task, work, tenant, job)

    def _switch_to(self, project: Project) -> None:
        # When an admin saves a tool, the new project has the same models, whose clients are reused.
        if project.models is not self._project.models:
            self._models = self._make_models(project.models, self._http_client)
        self._project = project
        self._executors = {}

    def _executor_for(self, project: Project) -> ToolExecutor:
        """Returns the project's executor. A tenant that has added tools has its own project."""
        if id(project) not in self._executors:
            executor = self._make_executor(project, self._http_client, self._now, self._pool)
            self._executors[id(project)] = executor
        return self._executors[id(project)]

    async def _recall_history(self, handle: H, count: int) -> ev.Recalled:
        return ev.Recalled(await self._recall(handle, count))

    def _prepare_model(
        self, handle: H, task: TaskState, work: AskModel, tenant: Tenant
    ) -> Job | Wait:
        # These are read now, because the job runs later and must not be affected by a reload in
        # between.
        flow, models = handle.flow, self._models
        model = self._project.models[work.model]
        model_request = ModelRequest(flow, task, work, self._project.of(task.accepted.tenant))

        async def ask() -> ev.AnyEvent:
            streams = self._drafts.is_watched(handle) if model.stream is None else model.stream
            # A task with sensitive fields shows no partial answer, because half of a sensitive
            # value cannot be recognised and masked.
            if streams and not task.accepted.sensitive and answer_is_output(flow, task):
                with self._drafts.open(handle) as show:
                    return await models.answer(model_request, show)
            return await models.answer(model_request)

        fallback = model.fallback or getattr(flow.steps[task.visit.step], "otherwise", None)
        request = LimitRequest("model", work.model, model.breaker, has_fallback=bool(fallback))
        if tenant.budgets:
            prompt_tokens = models.prompt_tokens(model_request)
            request = dataclasses.replace(
                request,
                tokens=prompt_tokens + model.max_tokens,
                cost=model.price.of(prompt_tokens, model.max_tokens),
            )
        admission = self._limiter.admit(handle, tenant, work.id, request, ask)
        if admission is BREAKER_OPEN and model.fallback:
            return self._prepare_model(handle, task, _with_model(work, model.fallback), tenant)
        if isinstance(admission, Denied):
            error = f"model {work.model}: {admission.reason}"
            return job_returning(ev.ModelFailed(task.next_turn, error))
        return admission

    async def _prepare_tool(
        self, handle: H, task: TaskState, work: Invoke, tenant: Tenant, job: Job
    ) -> Job | Wait:
        call = work.call
        tool = self._project.of(task.accepted.tenant).tools[call.tool]
        if not tenant.allows(task.accepted.role, "tools", call.tool):
            return _failing_job(call, "this tenant or role may no longer use it")
        deadline = retries_end(handle.flow, call)
        request = LimitRequest(
            "tool",
            call.tool,
            tool.breaker,
            cost=tool.cost,
            writes=call.wrote,
            has_fallback=has_fallback(handle.flow, task, call),
            deadline=deadline if deadline and deadline > self._now() else None,
        )
        if tool.cache is None or call.wrote:
            admission = self._limiter.admit(handle, tenant, work.id, request, job)
        else:
            admit = partial(self._limiter.admit, handle, tenant, work.id, job=job)
            admission = await self._cache.prepare(handle, tenant, tool, call, request, admit)
        if isinstance(admission, Denied):
            return _failing_job(call, admission.reason)
        return admission


def _with_model(work: AskModel, model: str) -> AskModel:
    agent = work.agent
    intent = agent.intent and replace(agent.intent, model=model)
    return replace(work, agent=replace(agent, model=model, intent=intent))


def _failing_job(call: Call, reason: str) -> Job:
    return job_returning(ev.CallFailed(call.id, call.attempt, reason))
