"""Intake's HTTP API: submits, lists and shows tasks, and takes the answers to their questions."""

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
from handrail.intake.journal import POLL_SECONDS, send_array, send_stream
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
    """The query parameters for waiting, paging and resuming."""

    wait: Annotated[float, Field(ge=0, le=3600)] = 0
    limit: Annotated[int, Field(ge=1, le=500)] = 50
    cursor: Annotated[int, Field(ge=0, lt=2**53)] | None = None
    after: Annotated[int, Field(ge=0)] = 0

    @classmethod
    def read(cls, given: Mapping[str, str]) -> Self:
        """Validates the parameters. Raises Refusal if one is invalid."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise Refusal("invalid", "; ".join(describe_errors(error))) from None


class Api:
    """Holds the handlers of intake's routes."""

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
                view = await self._wait_for_rest(admitted.ref, admitted.view, watcher, wait)
            else:
                view = await self._view_after_wait(admitted.ref, wait)
        await self._record_shown_request(caller, view)
        return respond(view, 200 if wait and view.at_rest else 202)

    async def show(self, request: web.Request) -> web.Response:
        caller = self._caller(request, "read", "wait")
        ref = ref_of(caller.tenant, request.match_info["task_id"])
        view = await self._view_after_wait(ref, Query.read(query_of(request)).wait)
        # The key is checked again, because it may have been removed during the wait.
        self._caller(request, "read", "wait")
        await self._record_shown_request(caller, view)
        return respond(view)

    async def page(self, request: web.Request) -> web.Response:
        caller = self._caller(request, "read", *FILTER_PARAMETERS, "limit", "cursor")
        query = Query.read(query_of(request))
        views, task_filter = self._app.store.views, TaskFilter.from_query(request.query.items())
        page = await views.page(caller.tenant, task_filter, query.cursor, query.limit)
        if task_filter.agent and not page.tasks and query.cursor is None:
            # An unknown agent is refused only if it has no tasks at all, because an agent that was
            # removed from the configuration may still have some.
            any_task = await views.page(caller.tenant, TaskFilter(agent=task_filter.agent), None, 1)
            if not any_task.tasks:
                require_agent(self._app.project, caller.tenant, caller.role, task_filter.agent)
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
            view = await self._read_view(ref, Watch.ALL)
            ref = ref_of(view.tenant, view.task_id)
            may_read = partial(self._may_still_read, request, view.tenant)
            journal = self._app.store.journal
            return await send_stream(request, journal, self._watchers, ref, after, may_read)
        return await send_array(request, self._app.store.journal, ref, after)

    async def prompts(self, request: web.Request) -> web.Response:
        """Responds with the prompt of each turn, rebuilt from the journal and masked."""
        if not checked_caller(self._app, request).sees_prompts:
            self._caller(request, "admin")
        journal = await self._app.store.journal.read(self._ref(request))
        task = await TaskHandle.of(self._app, journal)
        mask, masked = await asyncio.to_thread(masked_journal, task.state, journal.events)
        turns = await asyncio.to_thread(list, replay_prompts(task.flow, journal.events, masked))
        return web.json_response(body=encode(mask.hide(turns)))

    async def _record_shown_request(self, caller: Caller, view: TaskView) -> None:
        """Records which request the caller's key has been shown.

        A decision without a request id is refused if it may have been meant for an earlier
        request. This record is evidence that the sender has seen the open one.
        """
        if view.requests and caller.key:
            shown = self._app.store.shown_requests
            with suppress(StoreUnavailable):
                await shown.add(caller.tenant, caller.key, view.requests[0].request_id)

    def _may_still_read(self, request: web.Request, tenant: str) -> bool:
        """Says whether the key that opened a stream may still read the tenant's tasks."""
        with suppress(Refusal):
            caller = self._app.access.by_key(request.headers["Authorization"])
            return caller.require("read").tenant == tenant
        return False

    def _ref(self, request: web.Request, *parameters: str) -> str:
        """Returns the ref of the task in the URL, after checking that the caller may read."""
        caller = self._caller(request, "read", *parameters)
        return ref_of(caller.tenant, request.match_info["task_id"])

    def _caller(self, request: web.Request, scope: Scope, *parameters: str) -> Caller:
        """Returns the caller, who must have `scope`. The query may hold only the `parameters`."""
        return checked_caller(self._app, request, *parameters).require(scope)

    async def _read_view(self, ref: str, watch: Watch) -> TaskView:
        if view := await self._app.store.views.get(ref, watch):
            return view
        raise unknown_task(ref.partition(":")[2])

    async def _view_after_wait(self, ref: str, wait: float) -> TaskView:
        """Waits up to `wait` seconds for a task to end or need a person, and returns its view."""
        with self._watchers.watch(ref) as watcher:
            view = await self._read_view(ref, Watch.PARK_OR_FINISH if wait else Watch.NONE)
            if (merged_into := ref_of(view.tenant, view.task_id)) == ref:
                return await self._wait_for_rest(ref, view, watcher, wait)
        # The id is a duplicate that was merged into an earlier task.
        return await self._view_after_wait(merged_into, wait)

    async def _wait_for_rest(
        self, ref: str, view: TaskView, watcher: Watcher, seconds: float
    ) -> TaskView:
        """Waits for the task to end or need a person, and returns its latest view.

        The wait also ends after `seconds`, or when intake begins to shut down.
        """
        deadline = time.monotonic() + seconds
        while not view.at_rest and not self._watchers.closing:
            if (remaining := deadline - time.monotonic()) <= 0:
                break
            # The task is already accepted, so an outage of Redis must not fail the HTTP request.
            with suppress(StoreUnavailable):
                notified = await watcher.wait(min(remaining, POLL_SECONDS))
                view = notified or await self._read_view(ref, Watch.PARK_OR_FINISH)
        return view
