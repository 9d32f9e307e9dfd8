"""Does the work that `decide` asks for: model calls and tool calls."""

import asyncio
from contextlib import suppress

from msgspec.structs import replace

from handrail.core import events as ev
from handrail.core.commands import AskModel, Work
from handrail.core.flow import Flow
from handrail.core.state import Call, TaskState
from handrail.core.values import digest
from handrail.llm import ModelServer
from handrail.runtime.node import Node
from handrail.sdk import Cache
from handrail.sdk.fields import millis
from handrail.store import StoreUnavailable, patiently
from handrail.toolbox import Toolbox
from handrail.transport import Transport


class Hands:
    def __init__(self, node: Node) -> None:
        self._node, self._shelf = node, node.store.shelf
        self.transport = Transport()
        self._toolbox = Toolbox(node.project, self.transport, node.now)
        self._models = {n: ModelServer(m, self.transport) for n, m in node.project.models.items()}
        self._refreshes: set[asyncio.Task[ev.CallOutcome]] = set()

    def lacks(self, flow: Flow, work: Work) -> str | None:
        if isinstance(work, AskModel):
            return self._node.project.lacks(flow, "model", work.agent.model)
        return self._node.project.lacks(flow, work.call.role, work.call.tool)

    async def perform(self, flow: Flow, task: TaskState, work: Work) -> ev.AnyEvent:
        if isinstance(work, AskModel):
            return await self._models[work.agent.model].ask(flow, task, work.agent)
        call = work.call
        cache = self._node.project.tools[call.tool].cache if call.role == "tool" else None
        if cache and not call.wrote:
            return await self._through_cache(flow, task, call, cache)
        return await self._toolbox.invoke(flow, task, call)

    async def _through_cache(
        self, flow: Flow, task: TaskState, call: Call, cache: Cache
    ) -> ev.CallOutcome:
        accepted = task.accepted
        # A tool can answer by requester and context, so those are part of what was asked.
        asked = digest(call.tool, call.arguments, accepted.requester, accepted.context)
        name = f"{accepted.tenant}:{asked}"
        fresh, stale, if_error = (
            millis(a) if a else 0 for a in (cache.fresh, cache.stale, cache.if_error)
        )

        async def fetch() -> ev.CallOutcome:
            outcome = await self._toolbox.invoke(flow, task, call)
            if isinstance(outcome, ev.CallSucceeded):
                with suppress(StoreUnavailable):
                    entry = ev.stamp(outcome, self._node.now())
                    await self._shelf.put(name, entry, max(fresh, stale, if_error))
            return outcome

        kept = await patiently(lambda: self._shelf.get(name))
        if kept is None:
            return await fetch()
        age = self._node.now() - kept.at
        kept = replace(
            kept, call=call.id, attempt=call.attempt, stale_for=age if age > fresh else None
        )
        if age <= fresh:
            return kept
        if age <= stale:
            if await patiently(
                lambda: self._shelf.may_refresh(name, flow.tools[call.tool].timeout)
            ):
                self._refreshes.add(refresh := asyncio.create_task(fetch()))
                refresh.add_done_callback(self._refreshes.discard)
            return kept
        outcome = await fetch()
        outage = isinstance(outcome, ev.CallFailed) and outcome.retryable
        return kept if outage and age <= if_error else outcome
