"""Intake's HTTP API."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Annotated, Self

from aiohttp import web
from pydantic import BaseModel, Field, ValidationError

from handrail.api.filters import FILTER_PARAMETERS, TaskFilter
from handrail.api.messages import Answer, Intervention, Refusal, TaskMessage
from handrail.api.responses import TaskView
from handrail.config.tenants import Scope
from handrail.core.masking import masked_journal
from handrail.engine.auth import Caller
from handrail.engine.context import AppContext
from handrail.engine.intervene import intervene
from handrail.engine.submit.store import submit_task, task_id_for
from handrail.engine.submit.validate import require_agent
from handrail.engine.task_handle import TaskHandle, unknown_task
from handrail.intake.journal import LOOK_EVERY, array, stream
from handrail.intake.watchers import Watcher, Watchers
from handrail.llm import replay_prompts
from handrail.service.web import (
    TASK,
    checked_caller,
    idempotency_key,
    query_of,
    respond,
    respond_verdict,
)
from handrail.store import StoreUnavailable, Watch, ref_of
from handrail.util.errors import describe_errors
from handrail.util.json import encode


class Query(BaseModel):
    wait: Annotated[float, Field(ge=0, le=3600)] = 0
    limit: Annotated[int, Field(ge=1, le=500)] = 50
    cursor: Annotated[int, Field(ge=0, lt=2**53)] | None = None
    after: Annotated[int, Field(ge=0)] = 0

    @classmethod
    def read(cls, given: Mapping[str, str]) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise Refusal("invalid", "; ".join(describe_errors(error))) from None


class Api:
    def __init__(self, app: AppContext, watchers: Watchers) -> None:
        self._app, self._watchers = app, watchers

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/tasks", self.submit),
            web.get("/v1/tasks", self.page),
            web.get(TASK, self.show),
            web.get(f"{TASK}/events", self.events),
            web.get(f"{TASK}/prompts", self.prompts),
            web.post(f"{TASK}/answers", self.answer),
        ]

    async def submit(self, request: web.Request) -> web.Response:
        caller, wait = self._caller(request, "submit", "wait"), Query.read(query_of(request)).wait
        operator = caller.name if caller.standing == "operator" else None
        defaults = {"requester": operator} if operator else {}
        ignored = self._app.access.ignored_fields(caller)
        msg = TaskMessage.read(await request.read(), ignored, **defaults)
        caller.require_tenant(msg.tenant)
        key = idempotency_key(request)
        task_id = task_id_for(msg, key)
        watch = Watch.PARK_OR_FINISH if wait else Watch.NONE
        with self._watchers.watch(ref_of(caller.tenant, task_id)) as watcher:
            admitted = await submit_task(
                self._app,
                caller.tenant,
                task_id,
                msg,
                role=caller.role,
                submitted_by=operator,
                submitted_with=None if operator else caller.key,
                watch=watch,
                traceparent=request.headers.get("traceparent"),
                idempotency_key=key,
            )
            if admitted.view:
                view = await self._wait(admitted.ref, admitted.view, watcher, wait)
            else:
                view = await self._view(admitted.ref, wait)
        await self._note_shown(caller, view)
        return respond(view, 200 if wait and view.at_rest else 202)

    async def show(self, request: web.Request) -> web.Response:
        caller = self._caller(request, "read", "wait")
        ref = ref_of(caller.tenant, request.match_info["task_id"])
        view = await self._view(ref, Query.read(query_of(request)).wait)
        self._caller(request, "read", "wait")  # The key may have been removed during the wait.
        await self._note_shown(caller, view)
        return respond(view)

    async def page(self, request: web.Request) -> web.Response:
        caller = self._caller(request, "read", *FILTER_PARAMETERS, "limit", "cursor")
        query = Query.read(query_of(request))
        views, wanted = self._app.store.views, TaskFilter.from_query(request.query.items())
        page = await views.page(caller.tenant, wanted, query.cursor, query.limit)
        if wanted.agent and not page.tasks and query.cursor is None:
            # An agent that has left the configuration is still known by its tasks.
            ever = await views.page(caller.tenant, TaskFilter(agent=wanted.agent), None, 1)
            if not ever.tasks:
                require_agent(self._app.project, caller.tenant, caller.role, wanted.agent)
        return respond(page)

    async def answer(self, request: web.Request) -> web.Response:
        app, caller = self._app, self._caller(request, "submit")
        answer = Answer.read(await request.read(), app.access.ignored_fields(caller))
        if answer.task_id not in (None, request.match_info["task_id"]):
            raise Refusal("invalid", "task_id: the body and the URL name different tasks")
        msg = Intervention(
            expires_at=answer.expires_at,
            task_id=request.match_info["task_id"],
            request_id=answer.request_id,
            intervention_id=answer.intervention_id,
            intervention_type="confirm",
            decision="answer",
            result=answer.answer,
            metadata=answer.metadata,
        )
        sender = app.access.sender(caller, "http", idempotency_key(request), app.now())
        return respond_verdict(await intervene(app, caller.tenant, msg, sender))

    async def events(self, request: web.Request) -> web.StreamResponse:
        ref = self._ref(request, "after")
        resume = {"after": last} if (last := request.headers.get("Last-Event-ID")) else {}
        after = Query.read(query_of(request) | resume).after
        if "text/event-stream" in request.headers.get("Accept", ""):
            view = await self._get(ref, Watch.ALL)
            ref = ref_of(view.tenant, view.task_id)
            may_read = partial(self._may_still_read, request, view.tenant)
            journal = self._app.store.journal
            return await stream(request, journal, self._watchers, ref, after, may_read)
        return await array(request, self._app.store.journal, ref, after)

    async def prompts(self, request: web.Request) -> web.Response:
        if not checked_caller(self._app, request).sees_prompts:
            self._caller(request, "admin")
        tail = await self._app.store.journal.read(self._ref(request))
        task = await TaskHandle.of(self._app, tail)
        mask, masked = await asyncio.to_thread(masked_journal, task.state, tail.events)
        turns = await asyncio.to_thread(list, replay_prompts(task.flow, tail.events, masked))
        return web.json_response(body=encode(mask.hide(turns)))

    async def _note_shown(self, caller: Caller, view: TaskView) -> None:
        """A decision that names no request is then known to mean the one that this key fetched."""
        if view.requests and caller.key:
            shown = self._app.store.shown_requests
            with suppress(StoreUnavailable):
                await shown.add(caller.tenant, caller.key, view.requests[0].request_id)

    def _may_still_read(self, request: web.Request, tenant: str) -> bool:
        with suppress(Refusal):
            caller = self._app.access.by_key(request.headers["Authorization"])
            return caller.require("read").tenant == tenant
        return False

    def _ref(self, request: web.Request, *parameters: str) -> str:
        caller = self._caller(request, "read", *parameters)
        return ref_of(caller.tenant, request.match_info["task_id"])

    def _caller(self, request: web.Request, scope: Scope, *parameters: str) -> Caller:
        return checked_caller(self._app, request, *parameters).require(scope)

    async def _get(self, ref: str, watch: Watch) -> TaskView:
        if view := await self._app.store.views.get(ref, watch):
            return view
        raise unknown_task(ref.partition(":")[2])

    async def _view(self, ref: str, wait: float) -> TaskView:
        with self._watchers.watch(ref) as watcher:
            view = await self._get(ref, Watch.PARK_OR_FINISH if wait else Watch.NONE)
            if (first := ref_of(view.tenant, view.task_id)) == ref:
                return await self._wait(ref, view, watcher, wait)
        return await self._view(first, wait)  # The id was merged into an earlier task.

    async def _wait(self, ref: str, view: TaskView, watcher: Watcher, seconds: float) -> TaskView:
        deadline = time.monotonic() + seconds
        while not view.at_rest and not self._watchers.closing:
            if (left := deadline - time.monotonic()) <= 0:
                break
            with suppress(StoreUnavailable):  # The task is accepted, whatever Redis does now.
                view = await watcher.wait(min(left, LOOK_EVERY)) or await self._get(
                    ref, Watch.PARK_OR_FINISH
                )
        return view
