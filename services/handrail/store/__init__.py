"""Keeps all of the fleet's durable state in Redis.

Only this package builds Redis keys, runs scripts or uses the connection. Each script in `lua/` has
one typed wrapper here. `lua/lib/prelude.lua` lists the keys.
"""

from handrail.store.admin import AdminStore
from handrail.store.channels import ChannelStore
from handrail.store.constants import OPEN_REQUESTS_INDEX, Watch
from handrail.store.deliveries import DeliveryQueues
from handrail.store.fleet_stats import FleetStats
from handrail.store.formats import NewerFormat
from handrail.store.gates import Gates
from handrail.store.journal import Journal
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
from handrail.store.submissions import StoreFull, Submissions
from handrail.store.tool_changes import ToolChanges
from handrail.store.views import SensitiveFields, Views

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
    """Groups the parts of the store, which share one connection.

    Any method that reaches Redis may raise StoreUnavailable.
    """

    def __init__(
        self, url: str, namespace: str, sensitive_fields: SensitiveFields = lambda _, __: ()
    ) -> None:
        self._redis = redis = Connection(url, namespace)
        self.journal = Journal(redis, sensitive_fields)
        self.submissions = Submissions(redis, self.journal)
        self.schedule = Schedule(redis)
        self.views = Views(redis, sensitive_fields)
        self.outbox = OutboxStore(redis)
        self.deliveries = DeliveryQueues(redis)
        self.result_cache = ResultCache(redis)
        self.gates = Gates(redis)
        self.fleet = FleetStats(redis)
        self.admin = AdminStore(redis)
        self.tool_changes = ToolChanges(redis)
        self.shown_requests = ShownRequests(redis)
        self.sessions = Sessions(redis, "session")
        self.tickets = Sessions(redis, "ticket")
        self.signing_secret = SigningSecret(redis)
        self.notifications = Notifications(redis)
        self.address = redis.address
        self.now = self.schedule.now

    @property
    def healthy(self) -> bool:
        """Whether Redis answered the latest commands."""
        return self._redis.healthy

    async def open(self) -> None:
        """Connects. Raises UnsafeStore if this Redis could lose tasks."""
        await self._redis.open()

    async def close(self) -> None:
        await self._redis.close()

    async def check_replicas(self) -> None:
        """Raises StoreUnavailable unless as many Redis replicas answer as the URL requires."""
        await self.journal.read("", replicated=True)

    def channel(self, name: str) -> ChannelStore:
        """Returns the store of one chat channel."""
        return ChannelStore(self._redis, name)


def ref_of(tenant: str, task_id: str) -> str:
    """Returns a task's name in Redis."""
    return f"{tenant}:{task_id}"
