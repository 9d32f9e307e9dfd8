"""Gives the worker's dispatcher stand-ins for what a fleet keeps in Redis.

Limits, cached results and drafts (the text so far of a streamed reply) all concern other tasks or
other processes. A test runs a single task, so each stand-in does nothing.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

from handrail.config import Tenant
from handrail.core.model.flow import Flow
from handrail.core.model.state import Call
from handrail.sdk import Tool
from handrail.worker.interfaces import Admission, Job, LimitRequest


@dataclass(frozen=True)
class OfflineHandle:
    flow: Flow


class NoLimits:
    def admit(
        self, handle: OfflineHandle, tenant: Tenant, work_id: str, request: LimitRequest, job: Job
    ) -> Job:
        return job

    def unless_paused(self, handle: OfflineHandle, job: Job, writes: bool) -> Job:
        return job


class NoCache:
    async def prepare(
        self,
        handle: OfflineHandle,
        tenant: Tenant,
        tool: Tool,
        call: Call,
        request: LimitRequest,
        admit: Callable[[LimitRequest], Admission],
    ) -> Admission:
        return admit(request)


class NoDrafts:
    def is_watched(self, handle: OfflineHandle) -> bool:
        return False

    def open(self, handle: OfflineHandle) -> nullcontext[Callable[[str], None]]:
        return nullcontext(lambda text: None)
