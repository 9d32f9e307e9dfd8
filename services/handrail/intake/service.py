"""Assembles the intake service from its HTTP API and its AMQP consumer."""

from aiohttp import web

from handrail.engine.context import AppContext
from handrail.intake.http import Api
from handrail.intake.watchers import Watchers
from handrail.service.lifecycle import BackgroundTask, Service
from handrail.service.task_consumer import TaskConsumer


class Intake(Service):
    def __init__(self, app: AppContext) -> None:
        self.app = app
        self._inbox = TaskConsumer(app).inbox
        self._watchers = Watchers()

    def routes(self) -> list[web.RouteDef]:
        return Api(self.app, self._watchers).routes()

    def background_tasks(self) -> list[BackgroundTask]:
        watchers, notifications = self._watchers, self.app.store.notifications
        listening = notifications.listen_for_changes(watchers.on_change, watchers.wake_all)
        return [self._inbox.run(), listening]

    def is_consuming(self) -> bool:
        return self._inbox.up.is_set()

    async def drain(self) -> None:
        self._watchers.close()
        await self._inbox.drain()
