"""Redis, which holds the truth. Each Lua script has one typed wrapper here."""

from handrail.store.admin import AdminStore
from handrail.store.channels import ChannelStore
from handrail.store.deliveries import DeliveryQueues
from handrail.store.fleet_stats import FleetStats
from handrail.store.formats import NewerFormat
from handrail.store.gates import Gates
from handrail.store.journal import Journal, StoreFull
from handrail.store.notifications import Notifications
from handrail.store.outbox import OutboxMessage, OutboxStore
from handrail.store.redis.connection import (
    CommandFailed,
    Connection,
    StoreUnavailable,
    retry_while_unavailable,
)
from handrail.store.redis.safety import UnsafeStore
from handrail.store.result_cache import ResultCache
from handrail.store.schedule import Claim, Schedule
from handrail.store.sessions import Sessions
from handrail.store.shown_requests import ShownRequests
from handrail.store.signing_secret import SigningSecret
from handrail.store.tool_changes import ToolChanges
from handrail.store.views import OPEN_REQUESTS_INDEX, Sensitive, Views, Watch

__all__ = [
    "OPEN_REQUESTS_INDEX",
    "Claim",
    "CommandFailed",
    "NewerFormat",
    "OutboxMessage",
    "Store",
    "StoreFull",
    "StoreUnavailable",
    "UnsafeStore",
    "Watch",
    "ref_of",
    "retry_while_unavailable",
]


class Store:
    def __init__(self, url: str, namespace: str, sensitive: Sensitive = lambda _, __: ()) -> None:
        self._redis = Connection(url, namespace)
        self.journal = Journal(self._redis, sensitive)
        self.schedule = Schedule(self._redis)
        self.views = Views(self._redis, sensitive)
        self.outbox = OutboxStore(self._redis)
        self.deliveries = DeliveryQueues(self._redis)
        self.result_cache = ResultCache(self._redis)
        self.gates = Gates(self._redis)
        self.fleet = FleetStats(self._redis)
        self.admin = AdminStore(self._redis)
        self.tool_changes = ToolChanges(self._redis)
        self.shown_requests = ShownRequests(self._redis)
        self.sessions = Sessions(self._redis, "session")
        self.tickets = Sessions(self._redis, "ticket")
        self.signing_secret = SigningSecret(self._redis)
        self.notifications = Notifications(self._redis)
        self.address = self._redis.address
        self.now = self.schedule.now

    @property
    def healthy(self) -> bool:
        return self._redis.healthy

    async def open(self) -> None:
        await self._redis.open()

    async def close(self) -> None:
        await self._redis.close()

    async def check_replicas(self) -> None:
        await self.journal.read("", replicated=True)

    def channel(self, name: str) -> ChannelStore:
        return ChannelStore(self._redis, name)


def ref_of(tenant: str, task_id: str) -> str:
    return f"{tenant}:{task_id}"
