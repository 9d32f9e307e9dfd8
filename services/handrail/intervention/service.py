"""Assembles the intervention service from its routes, its consumer and its background tasks."""

from aiohttp import web

from handrail.api.messages import Intervention, Refusal
from handrail.engine.context import AppContext
from handrail.engine.intervene import intervene
from handrail.http_client import HttpClient
from handrail.intervention import console, retention
from handrail.intervention.admin import http as admin_http
from handrail.intervention.amqp import InterventionConsumer
from handrail.intervention.delivery.channel_manager import ChannelManager
from handrail.intervention.delivery.worker import DeliveryWorker
from handrail.service.lifecycle import BackgroundTask, Service
from handrail.service.web import TASK, checked_caller, idempotency_key, respond_verdict


class InterventionService(Service):
    def __init__(self, app: AppContext, public_url: str | None = None) -> None:
        self.app = app
        self._inbox = InterventionConsumer(app).inbox
        self._http_client = HttpClient()
        self._channels = ChannelManager(app, self._http_client)
        self._delivery_worker = DeliveryWorker(app, self._channels, self._http_client, public_url)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post(f"{TASK}/interventions", self._intervene),
            web.route("*", "/v1/channels/{name}", self._channels.callback),
            *admin_http.routes(self.app),
            *console.routes(self.app),
        ]

    def background_tasks(self) -> list[BackgroundTask]:
        return [
            self._inbox.run(),
            self._channels.run(),
            self._delivery_worker.run(),
            self._delivery_worker.listen(),
            retention.run(self.app),
            console.sessions.end_with_their_keys(self.app),
        ]

    def is_consuming(self) -> bool:
        return self._inbox.up.is_set()

    async def drain(self) -> None:
        await self._inbox.drain()
        await self._delivery_worker.drain()

    async def close(self) -> None:
        await self._channels.close()
        await self._http_client.close()
        await super().close()

    async def _intervene(self, request: web.Request) -> web.Response:
        app, received, task_id = self.app, self.app.now(), request.match_info["task_id"]
        caller = checked_caller(app, request)
        try:
            msg = Intervention.read(await request.read(), app.access.ignored_fields(caller))
            caller.require_tenant(msg.tenant)
            if msg.task_id not in (None, task_id):
                raise Refusal(
                    "invalid", f"task_id: the body says {msg.task_id!r}, the URL {task_id!r}"
                )
            caller = app.access.speaking_for(caller, msg.approver_id)
            sender = app.access.sender(caller, "http", idempotency_key(request), received)
            verdict = await intervene(
                app, caller.tenant, msg.model_copy(update={"task_id": task_id}), sender
            )
        except Refusal as refusal:
            verdict = refusal.verdict()
        return respond_verdict(verdict)
