"""One replica's hold on Redis and the broker."""

import asyncio
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any, NoReturn

from handrail.bus import Broker, Publisher
from handrail.config import Project
from handrail.core.model.events import TaskAccepted
from handrail.core.model.flow import Flow
from handrail.core.tightening import tighten
from handrail.engine.auth import Access
from handrail.engine.config_overlay import ConfigOverlay
from handrail.engine.config_reload import follow, version_of
from handrail.engine.outbox import Outbox
from handrail.engine.usage_stats import UsageStats
from handrail.store import Store, StoreUnavailable, retry_while_unavailable
from handrail.util.time import Millis

SWEEP_EVERY = 0.25
SHORTEST_NAP = 0.005
SWEEP_BATCH = 500


@dataclass(frozen=True)
class ServiceSettings:
    amqp_url: str = field(repr=False)
    redis_url: str = field(repr=False)
    namespace: str
    lease: Millis
    dev_key: str | None = field(default=None, repr=False)


class AppContext:
    def __init__(self, project: Project, settings: ServiceSettings) -> None:
        self.settings = settings
        self._adopt(project)
        self._loaded = version_of(project.path)
        self.store = Store(settings.redis_url, settings.namespace, self._sensitive)
        self.now = self.store.now
        self.broker = Broker(settings.amqp_url, settings.namespace)
        self.publisher = Publisher(self.broker)
        self.outbox = Outbox(self.store, self.publisher)
        self.usage_stats = UsageStats(self.store)
        self.overlay = ConfigOverlay(self.store, project, self._adopt)

    async def open(self) -> None:
        """Waits for Redis. Raises UnsafeStore."""
        await retry_while_unavailable(self.store.open)
        await retry_while_unavailable(lambda: self.store.schedule.sweep(0))  # Sets the clock.
        await retry_while_unavailable(self.overlay.latest)
        await self._share_out()

    def background_tasks(self) -> list[Coroutine[Any, Any, NoReturn]]:
        return [
            self.publisher.run(),
            self.publisher.send_wakeups(),
            self.outbox.sweep(),
            self.outbox.mark_sent_regularly(),
            self.usage_stats.save_regularly(),
            self._sweep(),
            self.overlay.follow(),
            follow(self.project.path, self._loaded, self.change),
        ]

    async def change(self, project: Project) -> None:
        """Take up a new version of the file."""
        await self.overlay.declare(project)
        await self._share_out()

    async def flow(self, accepted: TaskAccepted) -> Flow:
        """The flow that a task pinned, under today's approvers and safety settings."""
        if (key := self._flow_key(accepted)) not in self._flows:
            pinned = await self.store.journal.flow(accepted.flow)
            # The tenant may have got a project of its own while the flow was being read.
            key, project = self._flow_key(accepted), self.project.of(accepted.tenant)
            present = project.versions.get((pinned.name, pinned.version))
            tools = {n: project.tool_data[n] for n, t in pinned.tools.items() if project.has(t)}
            self._flows[key] = tighten(pinned, present.flow if present else None, tools)
        return self._flows[key]

    def _flow_key(self, accepted: TaskAccepted) -> tuple[str, str | None]:
        return accepted.flow, accepted.tenant if accepted.tenant in self.project.by_tenant else None

    def _sensitive(self, tenant: str, agent: str) -> tuple[str, ...]:
        program = self.project.of(tenant).programs.get(agent)
        return program.sensitive if program else ()

    def _adopt(self, project: Project) -> None:
        self.project = project
        self.access = Access(project.tenants, self.settings.dev_key)
        self._flows: dict[tuple[str, str | None], Flow] = {}

    async def _share_out(self) -> None:
        shares = [(name, t.max_running, t.weight) for name, t in self.project.tenants.items()]
        await retry_while_unavailable(lambda: self.store.schedule.limit(shares))

    async def _sweep(self) -> NoReturn:
        while True:
            try:
                woken, idle = await self.store.schedule.sweep(SWEEP_BATCH)
            except StoreUnavailable:
                await retry_while_unavailable(lambda: self.store.schedule.sweep(0))
                # Nobody could renew a lease during the outage, so give their holders the time to.
                await asyncio.sleep(self.settings.lease / 1000 / 2)
                continue
            self.publisher.announce_runnable(woken)
            await asyncio.sleep(min(max(idle / 1000, SHORTEST_NAP), SWEEP_EVERY))
