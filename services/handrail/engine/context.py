"""Holds what all the parts of one replica share: its configuration, Redis and the broker."""

from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeAlias

from handrail.bus import Broker, Publisher
from handrail.config import Project
from handrail.core.model.events import TaskAccepted
from handrail.core.model.flow import Flow
from handrail.core.tightening import tighten
from handrail.engine.auth import Access
from handrail.engine.config_overlay import ConfigOverlay
from handrail.engine.config_reload import file_version, reload_on_change
from handrail.engine.outbox import Outbox
from handrail.engine.sweep import sweep_forever, sync_clock
from handrail.engine.usage_stats import UsageStats
from handrail.store import Store, retry_while_unavailable
from handrail.store.schedule import TenantLimits
from handrail.util.time import Millis

# A flow's hash and a tenant. The tenant is None unless its admins have changed its tools, which
# gives it a project of its own.
_FlowKey: TypeAlias = tuple[str, str | None]


@dataclass(frozen=True)
class ServiceSettings:
    """Holds the settings that come from the command line or the environment."""

    amqp_url: str = field(repr=False)
    redis_url: str = field(repr=False)
    namespace: str
    lease: Millis  # How long a lease lasts unless it is renewed.
    dev_key: str | None = field(default=None, repr=False)


class AppContext:
    """Gives a service its current project and its connections.

    `project` and `access` are replaced whenever the configuration changes, so do not keep them.
    """

    def __init__(self, project: Project, settings: ServiceSettings) -> None:
        self.settings = settings
        self._set_project(project)
        # This is read now, so that an edit of the file while `open` waits for Redis is noticed.
        self._loaded_version = file_version(project.path)
        self.store = Store(settings.redis_url, settings.namespace, self._sensitive_fields)
        self.now = self.store.now
        self.broker = Broker(settings.amqp_url, settings.namespace)
        self.publisher = Publisher(self.broker)
        self.outbox = Outbox(self.store, self.publisher)
        self.usage_stats = UsageStats(self.store)
        self.overlay = ConfigOverlay(self.store, project, self._set_project)

    async def open(self) -> None:
        """Waits for Redis, and applies the tool changes that it holds. Raises UnsafeStore."""
        await retry_while_unavailable(self.store.open)
        await sync_clock(self.store)
        await retry_while_unavailable(self.overlay.latest)
        await self._store_tenant_limits()

    def background_tasks(self) -> list[Coroutine[Any, Any, NoReturn]]:
        """Returns the loops that every replica runs, whichever service it belongs to."""
        return [
            self.publisher.run(),
            self.publisher.send_wakeups(),
            self.outbox.resend_overdue_forever(),
            self.outbox.mark_sent_forever(),
            self.usage_stats.save_forever(),
            sweep_forever(self.store, self.publisher, self.settings.lease),
            self.overlay.poll_forever(),
            reload_on_change(self.project.path, self._loaded_version, self.reload),
        ]

    async def reload(self, project: Project) -> None:
        """Switches to a project that was loaded from a new version of the configuration file."""
        await self.overlay.set_file_project(project)
        await self._store_tenant_limits()

    async def flow(self, accepted: TaskAccepted) -> Flow:
        """Returns a task's flow snapshot, tightened by the current configuration.

        `tighten` applies the current approvers, and the stricter value of each safety setting.
        """
        if (key := self._flow_key(accepted)) not in self._flows:
            snapshot = await self.store.journal.flow(accepted.flow)
            # The tenant may have got a project of its own while the snapshot was being read.
            key, project = self._flow_key(accepted), self.project.of(accepted.tenant)
            current = project.versions.get((snapshot.name, snapshot.version))
            tools = {n: project.tool_data[n] for n, t in snapshot.tools.items() if project.has(t)}
            self._flows[key] = tighten(snapshot, current.flow if current else None, tools)
        return self._flows[key]

    def _flow_key(self, accepted: TaskAccepted) -> _FlowKey:
        return accepted.flow, accepted.tenant if accepted.tenant in self.project.by_tenant else None

    def _sensitive_fields(self, tenant: str, agent: str) -> tuple[str, ...]:
        program = self.project.of(tenant).programs.get(agent)
        return program.sensitive if program else ()

    def _set_project(self, project: Project) -> None:
        self.project = project
        self.access = Access(project.tenants, self.settings.dev_key)
        self._flows: dict[_FlowKey, Flow] = {}

    async def _store_tenant_limits(self) -> None:
        tenants = self.project.tenants.items()
        limits = [TenantLimits(name, tenant.max_running, tenant.weight) for name, tenant in tenants]
        await retry_while_unavailable(lambda: self.store.schedule.set_tenant_limits(limits))
