"""Redis, which holds the truth. Each Lua script has one typed wrapper here."""

from handrail.store.admin import AdminStore
from handrail.store.deliveries import DeliveryQueues
from handrail.store.fleet_stats import FleetStats
from handrail.store.formats import NewerFormat
from handrail.store.gates import Gates
from handrail.store.journal import Journal, StoreFull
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
from handrail.store.shown_requests import ShownRequests
from handrail.store.tool_changes import ToolChanges
from handrail.store.views import Sensitive, Views, Watch

__all__ = [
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
        self.redis = Connection(url, namespace)
        self.journal = Journal(self.redis, sensitive)
        self.schedule = Schedule(self.redis)
        self.views = Views(self.redis, sensitive)
        self.letters = OutboxStore(self.redis)
        self.deliveries = DeliveryQueues(self.redis)
        self.result_cache = ResultCache(self.redis)
        self.gates = Gates(self.redis)
        self.fleet = FleetStats(self.redis)
        self.admin = AdminStore(self.redis)
        self.tool_changes = ToolChanges(self.redis)
        self.shown_requests = ShownRequests(self.redis)
        self.now = self.schedule.now


def ref_of(tenant: str, task_id: str) -> str:
    return f"{tenant}:{task_id}"
