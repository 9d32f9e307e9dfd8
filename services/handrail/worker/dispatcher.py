"""Makes jobs of the work that `decide` asks for, if this worker can and may do it now."""

from dataclasses import replace as replace_field
from functools import partial

from msgspec.structs import replace

from handrail.config import Project, Tenant
from handrail.core.calls.machine import retries_end
from handrail.core.drivers.workflow import answer_is_output, has_fallback
from handrail.core.model import events as ev
from handrail.core.model.commands import AskModel, Invoke, Recall, Wait, Work
from handrail.core.model.state import Call, TaskState
from handrail.engine.context import AppContext
from handrail.engine.task_handle import TaskHandle
from handrail.executor import ResourcePool, ToolExecutor
from handrail.http_client import HttpClient
from handrail.llm import Models
from handrail.llm.request import ModelRequest
from handrail.store import Watch, retry_while_unavailable
from handrail.worker.cache import CachedRead
from handrail.worker.draft import Draft
from handrail.worker.limiter import BREAKER_OPEN, Denied, Job, Limiter, LimitRequest
from handrail.worker.liveness import WorkerEnvironment

LOOK_AGAIN_AFTER = 2_000  # When the task needs a worker that has something this one lacks.


class Dispatcher:
    def __init__(self, app: AppContext) -> None:
        self._app, self._http_client, self._limiter = app, HttpClient(), Limiter(app)
        self._pool = ResourcePool()
        self._project, self._models = app.project, Models(app.project.models, self._http_client)
        self._executors: dict[int, ToolExecutor] = {}

    async def prepare(self, held: TaskHandle, task: TaskState, work: Work) -> Job | Wait:
        """`task` is the state as it will be once the plan is committed."""
        if self._project is not self._app.project:
            self._equip(self._app.project)
        if isinstance(work, Recall):
            return partial(self._recall, held.ref, work.keep)
        project = self._project.of(task.accepted.tenant)
        if isinstance(work, AskModel):
            lack = project.lacks(held.flow, "model", work.model)
        else:
            call = work.call
            given = task.calls[call.of].arguments if call.of else call.arguments
            lack = project.lacks(held.flow, call.role, call.tool, given)
        tenant = self._project.tenants.get(task.accepted.tenant)
        if tenant is None or lack:
            reason = f"a worker that has {lack or f'tenant {task.accepted.tenant}'}"
            return Wait(self._app.now() + LOOK_AGAIN_AFTER, reason)
        if isinstance(work, AskModel):
            return self._prepare_model(held, task, work, tenant)
        job = partial(self._executor(project).invoke, held.flow, task, work.call)
        if work.call.role == "undo":
            return self._limiter.unless_paused(held, job, writes=True)
        if work.call.role != "tool":
            return job  # No quota or budget may keep an effect from being settled or undone.
        return await self._prepare_tool(held, task, work, tenant, job)

    def environment(self, tenant: str) -> WorkerEnvironment:
        return WorkerEnvironment(self._app.project.of(tenant))

    async def close(self) -> None:
        await self._pool.close()
        await self._http_client.close()

    def _equip(self, project: Project) -> None:
        if project.models is not self._project.models:  # They stay when an admin saves a tool.
            self._models = Models(project.models, self._http_client)
        self._project, self._executors = project, {}

    def _executor(self, project: Project) -> ToolExecutor:
        """A tenant that has added tools has its own project, and so its own toolbox."""
        if id(project) not in self._executors:
            executor = ToolExecutor(project, self._http_client, self._app.now, self._pool)
            self._executors[id(project)] = executor
        return self._executors[id(project)]

    async def _recall(self, ref: str, keep: int) -> ev.Recalled:
        return ev.Recalled(
            await retry_while_unavailable(lambda: self._app.store.journal.recall(ref, keep))
        )

    def _prepare_model(
        self, held: TaskHandle, task: TaskState, work: AskModel, tenant: Tenant
    ) -> Job | Wait:
        models, model, flow = self._models, self._project.models[work.model], held.flow
        question = ModelRequest(flow, task, work, self._project.of(task.accepted.tenant))
        store_draft = partial(self._app.store.journal.draft, held.ref, held.lease or "")

        async def ask() -> ev.AnyEvent:
            streams = held.watch == Watch.ALL if model.stream is None else model.stream
            # A sensitive value cannot be told from its first letters, so such a task shows none.
            shows = streams and not task.accepted.sensitive and answer_is_output(flow, task)
            with Draft(store_draft) as draft:
                return await models.answer(question, draft.show if shows else None)

        fallback = model.fallback or getattr(flow.steps[task.visit.step], "otherwise", None)
        demand = LimitRequest("model", work.model, model.breaker, has_fallback=bool(fallback))
        if tenant.budgets:
            prompt = models.prompt_tokens(question)
            cost = model.price.of(prompt, model.max_tokens)
            demand = replace_field(demand, tokens=prompt + model.max_tokens, cost=cost)
        admitted = self._limiter.admit(held, tenant, work.id, demand, ask)
        if admitted is BREAKER_OPEN and model.fallback:
            return self._prepare_model(held, task, _asking(work, model.fallback), tenant)
        if isinstance(admitted, Denied):
            return _gives(ev.ModelFailed(task.next_turn, f"model {work.model}: {admitted.why}"))
        return admitted

    async def _prepare_tool(
        self, held: TaskHandle, task: TaskState, work: Invoke, tenant: Tenant, job: Job
    ) -> Job | Wait:
        call, tool = work.call, self._project.of(task.accepted.tenant).tools[work.call.tool]
        if not tenant.allows(task.accepted.role, "tools", call.tool):
            return _refusal(call, "this tenant or role may no longer use it")
        deadline = retries_end(held.flow, call)
        demand = LimitRequest(
            "tool",
            call.tool,
            tool.breaker,
            cost=tool.cost,
            writes=call.wrote,
            has_fallback=has_fallback(held.flow, task, call),
            deadline=deadline if deadline and deadline > self._app.now() else None,
        )
        admit = partial(self._limiter.admit, held, tenant, work.id, job=job)
        found: ev.CallSucceeded | Job | Wait | Denied
        if tool.cache is None or call.wrote:
            found = admit(demand)
        else:
            quota, timeout = tenant.quotas.get(call.tool), held.flow.tools[call.tool].timeout
            read = CachedRead(self._app.store, task.accepted, call, tool.cache)
            reserves = bool((quota and quota.concurrency) or (tool.cost and tenant.budgets))
            found = await read.prepare(demand, admit, timeout, reserves)
        if isinstance(found, Denied):
            return _refusal(call, found.why)
        return _gives(found) if isinstance(found, ev.CallSucceeded) else found


def _asking(work: AskModel, model: str) -> AskModel:
    agent = work.agent
    intent = agent.intent and replace(agent.intent, model=model)
    return replace(work, agent=replace(agent, model=model, intent=intent))


def _gives(outcome: ev.AnyEvent) -> Job:
    async def job() -> ev.AnyEvent:
        return outcome

    return job


def _refusal(call: Call, why: str) -> Job:
    return _gives(ev.CallFailed(call.id, call.attempt, why))
