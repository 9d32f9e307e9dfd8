"""The HTTP routes of the operators' commands. Each acts on the tenant that owns the API key."""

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
from handrail.intervention.admin import bulk, erasure, export, rejected
from handrail.intervention.admin.audit_log import record
from handrail.intervention.admin.explain import explain
from handrail.intervention.admin.forks import ForkSource
from handrail.intervention.admin.overview import overview
from handrail.judge.forks import point_at
from handrail.service.web import TASK, checked_caller, query_of, respond
from handrail.store import ref_of
from handrail.util.time import to_datetime

CommandT = TypeVar("CommandT", bound=AdminCommand)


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
        web.post("/v1/rejected/{verb:resend|discard}", api.resend_or_discard),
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
        caller, command = await self._read_command(request, ForkOrder, "read")
        parent = await ForkSource.read(self._app, caller, request.match_info["task_id"])
        point = point_at(parent.task.state, command.step, command.turn)
        task_id = await parent.fork(point, command.dry_run, command.order_id, command.comment)
        if view := await self._app.store.views.get(ref_of(caller.tenant, task_id)):
            return respond(view, 202)
        raise unknown_task(task_id)

    async def erase(self, request: web.Request) -> web.Response:
        caller, command = await self._read_command(request, EraseOrder)
        task_id = request.match_info["task_id"]
        return respond(await erasure.erase(self._app, caller, task_id, command))

    async def retry(self, request: web.Request) -> web.Response:
        return respond(
            await bulk.retry(self._app, *await self._read_command(request, BulkOrder, "read"))
        )

    async def abort(self, request: web.Request) -> web.Response:
        return respond(
            await bulk.abort(self._app, *await self._read_command(request, BulkAbort, "read"))
        )

    async def pauses(self, request: web.Request) -> web.Response:
        return await self._respond_with_pauses(self._reader(request))

    async def pause(self, request: web.Request) -> web.Response:
        app, (caller, command) = self._app, await self._read_command(request, PauseOrder)
        if command.agent is not None:  # A pause of a misspelt name would silently stop nothing.
            require_agent(app.project, caller.tenant, None, command.agent)
        await record(app, caller, "pause", command.comment, agent=command.agent)
        since = to_datetime(app.now())
        pause = Pause(agent=command.agent, by=caller.name, since=since, comment=command.comment)
        await app.store.gates.pause(caller.tenant, pause)
        return await self._respond_with_pauses(caller)

    async def resume(self, request: web.Request) -> web.Response:
        app, (caller, command) = self._app, await self._read_command(request, PauseOrder)
        paused = {pause.agent for pause in await app.store.gates.pauses(caller.tenant)}
        if command.agent is not None and command.agent not in paused:
            require_agent(app.project, caller.tenant, None, command.agent)
        await record(app, caller, "resume", command.comment, agent=command.agent)
        await app.store.gates.resume(caller.tenant, command.agent)
        return await self._respond_with_pauses(caller, lifted=command.agent in paused)

    async def rejected(self, request: web.Request) -> web.Response:
        return respond(await rejected.list_messages(self._app, self._reader(request).tenant))

    async def resend_or_discard(self, request: web.Request) -> web.Response:
        caller, command = await self._read_command(request, RejectedOrder)
        resend = request.match_info["verb"] == "resend"
        return respond(await rejected.resend_or_discard(self._app, caller, command, resend))

    async def export(self, request: web.Request) -> web.Response:
        caller = self._reader(request, *FILTER_PARAMETERS, "cursor")
        task_filter = TaskFilter.from_query(request.query.items())
        cursor = query_of(request).get("cursor", "")
        return respond(await export.export(self._app, caller, task_filter, cursor))

    def _reader(self, request: web.Request, *parameters: str) -> Caller:
        """Returns the caller of a read-only command. The query may hold only the `parameters`."""
        return checked_caller(self._app, request, *parameters).require("intervene", "read")

    async def _read_command(
        self, request: web.Request, kind: type[CommandT], *extra_scopes: Scope
    ) -> tuple[Caller, CommandT]:
        """Returns the caller and the command in the HTTP request's body.

        A command whose response describes tasks passes `read` in `extra_scopes`.
        """
        caller = checked_caller(self._app, request).require("intervene", *extra_scopes)
        command = kind.read(await request.read())
        caller = self._app.access.speaking_for(caller, command.approver_id)
        if caller.standing == "outsider":
            raise Refusal("not_entitled", f"{caller.name} is not an operator of this tenant")
        return caller, command

    async def _respond_with_pauses(self, caller: Caller, lifted: bool = False) -> web.Response:
        pauses = await self._app.store.gates.pauses(caller.tenant)
        return respond(Pauses(pauses=pauses, lifted=lifted))
