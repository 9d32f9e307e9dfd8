"""Operators' commands over HTTP. Each is for the tenant of its key."""

from typing import TypeVar

from aiohttp import web

from handrail.api.admin import (
    AdminCommand,
    BulkAbort,
    BulkOrder,
    EraseOrder,
    ForkOrder,
    Pause,
    PauseOrder,
    Pauses,
    RejectedOrder,
)
from handrail.api.filters import FILTER_PARAMETERS, TaskFilter
from handrail.api.messages import Refusal
from handrail.config.tenants import Scope
from handrail.engine.auth import Caller
from handrail.engine.context import AppContext
from handrail.engine.submit.validate import require_agent
from handrail.engine.task_handle import unknown_task
from handrail.intervention import retention
from handrail.intervention.admin import bulk, erasure, export, rejected
from handrail.intervention.admin.audit_log import record
from handrail.intervention.admin.explain import explain
from handrail.intervention.admin.forks import ForkSource
from handrail.intervention.admin.overview import overview
from handrail.judge.forks import point_at
from handrail.service.web import TASK, checked_caller, query_of, respond
from handrail.store import ref_of
from handrail.util.time import to_datetime

__all__ = ["retention", "routes"]

OrderT = TypeVar("OrderT", bound=AdminCommand)


def routes(app: AppContext) -> list[web.RouteDef]:
    api = _Api(app)
    return [
        web.get("/v1/overview", api.overview),
        web.get(f"{TASK}/explanation", api.explain),
        web.post(f"{TASK}/forks", api.fork),
        web.post(f"{TASK}/erasure", api.erase),
        web.post("/v1/bulk/retry", api.retry),
        web.post("/v1/bulk/abort", api.abort),
        web.get("/v1/pauses", api.pauses),
        web.post("/v1/pause", api.pause),
        web.post("/v1/resume", api.resume),
        web.get("/v1/rejected", api.rejected),
        web.post("/v1/rejected/{verb:resend|discard}", api.settle_rejected),
        web.get("/v1/audit", api.export, allow_head=False),
    ]


class _Api:
    def __init__(self, app: AppContext) -> None:
        self._app = app

    async def overview(self, request: web.Request) -> web.Response:
        caller = self._reader(request)
        return respond(await overview(self._app, caller.tenant, caller.admin))

    async def explain(self, request: web.Request) -> web.Response:
        tenant = self._reader(request).tenant
        return respond(await explain(self._app, tenant, request.match_info["task_id"]))

    async def fork(self, request: web.Request) -> web.Response:
        caller, order = await self._order(request, ForkOrder, "read")
        parent = await ForkSource.read(self._app, caller, request.match_info["task_id"])
        point = point_at(parent.task.state, order.step, order.turn)
        task_id = await parent.fork(point, order.dry_run, order.order_id, order.comment)
        if view := await self._app.store.views.get(ref_of(caller.tenant, task_id)):
            return respond(view, 202)
        raise unknown_task(task_id)

    async def erase(self, request: web.Request) -> web.Response:
        caller, order = await self._order(request, EraseOrder)
        task_id = request.match_info["task_id"]
        return respond(await erasure.erase(self._app, caller, task_id, order))

    async def retry(self, request: web.Request) -> web.Response:
        return respond(await bulk.retry(self._app, *await self._order(request, BulkOrder, "read")))

    async def abort(self, request: web.Request) -> web.Response:
        return respond(await bulk.abort(self._app, *await self._order(request, BulkAbort, "read")))

    async def pauses(self, request: web.Request) -> web.Response:
        return await self._pauses_of(self._reader(request))

    async def pause(self, request: web.Request) -> web.Response:
        app, (caller, order) = self._app, await self._order(request, PauseOrder)
        if order.agent is not None:  # To pause a misspelt name would stop nothing.
            require_agent(app.project, caller.tenant, None, order.agent)
        await record(app, caller, "pause", order.comment, agent=order.agent)
        since = to_datetime(app.now())
        pause = Pause(agent=order.agent, by=caller.name, since=since, comment=order.comment)
        await app.store.gates.pause(caller.tenant, pause)
        return await self._pauses_of(caller)

    async def resume(self, request: web.Request) -> web.Response:
        app, (caller, order) = self._app, await self._order(request, PauseOrder)
        paused = {pause.agent for pause in await app.store.gates.pauses(caller.tenant)}
        if order.agent is not None and order.agent not in paused:
            require_agent(app.project, caller.tenant, None, order.agent)
        await record(app, caller, "resume", order.comment, agent=order.agent)
        await app.store.gates.resume(caller.tenant, order.agent)
        return await self._pauses_of(caller, lifted=order.agent in paused)

    async def rejected(self, request: web.Request) -> web.Response:
        return respond(await rejected.look(self._app, self._reader(request).tenant))

    async def settle_rejected(self, request: web.Request) -> web.Response:
        caller, order = await self._order(request, RejectedOrder)
        resend = request.match_info["verb"] == "resend"
        return respond(await rejected.settle(self._app, caller, order, resend))

    async def export(self, request: web.Request) -> web.Response:
        caller = self._reader(request, *FILTER_PARAMETERS, "cursor")
        wanted = TaskFilter.from_query(request.query.items())
        cursor = query_of(request).get("cursor", "")
        return respond(await export.export(self._app, caller, wanted, cursor))

    def _reader(self, request: web.Request, *parameters: str) -> Caller:
        return checked_caller(self._app, request, *parameters).require("intervene", "read")

    async def _order(
        self, request: web.Request, kind: type[OrderT], *more: Scope
    ) -> tuple[Caller, OrderT]:
        """An order whose answer tells of tasks needs `read` too."""
        caller = checked_caller(self._app, request).require("intervene", *more)
        order = kind.read(await request.read())
        caller = self._app.access.speaking_for(caller, order.approver_id)
        if caller.standing == "outsider":
            raise Refusal("not_entitled", f"{caller.name} is not an operator of this tenant")
        return caller, order

    async def _pauses_of(self, caller: Caller, lifted: bool = False) -> web.Response:
        pauses = await self._app.store.gates.pauses(caller.tenant)
        return respond(Pauses(pauses=pauses, lifted=lifted))
