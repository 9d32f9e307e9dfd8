from aiohttp import web

from handrail.intake.http import Api
from handrail.intake.watchers import Watchers
from handrail.runtime.node import Node
from handrail.runtime.service import Chore, Service
from handrail.runtime.task_entrance import TaskEntrance


class Intake(Service):
    def __init__(self, node: Node) -> None:
        self.node = node
        self._inbox = TaskEntrance(node).inbox
        self._watchers = Watchers()

    def routes(self) -> list[web.RouteDef]:
        return Api(self.node, self._watchers).routes()

    def chores(self) -> list[Chore]:
        watchers, redis = self._watchers, self.node.store.redis
        return [self._inbox.run(), redis.listen("changes", watchers.on_change, watchers.wake_all)]

    def is_consuming(self) -> bool:
        return self._inbox.up.is_set()

    async def drain(self) -> None:
        self._watchers.close()
        await self._inbox.drain()
