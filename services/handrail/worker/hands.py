"""Does the work that `decide` asks for: model calls and tool calls."""

import asyncio
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from handrail.core import events as ev
from handrail.core.commands import AskModel, Recall, Work
from handrail.core.flow import Flow
from handrail.core.state import Call, TaskState
from handrail.core.values import digest
from handrail.llm import Models
from handrail.runtime.commits import OpenTask
from handrail.runtime.node import Node
from handrail.sdk import Cache
from handrail.sdk.fields import millis
from handrail.store import StoreUnavailable, Watch, patiently
from handrail.toolbox import Toolbox
from handrail.transport import Transport
from handrail.worker.draft import Draft


class Hands:
    def __init__(self, node: Node) -> None:
        self._node, self._shelf = node, node.store.shelf
        self.transport = Transport()
        self._toolbox = Toolbox(node.project, self.transport, node.now)
        self._models = Models(node.project.models, self.transport)
        self._refreshes: set[asyncio.Task[ev.CallOutcome]] = set()

    def lacks(self, flow: Flow, work: Work) -> str | None:
        if isinstance(work, AskModel):
            return self._node.project.lacks(flow, "model", work.model)
        if isinstance(work, Recall):
            return None
        return self._node.project.lacks(flow, work.call.role, work.call.tool)

    async def perform(self, held: OpenTask, work: Work) -> ev.AnyEvent:
        if isinstance(work, AskModel):
            return await self._ask(held, work)
        if isinstance(work, Recall):
            journal = self._node.store.journal
            return ev.Recalled(await patiently(lambda: journal.recall(held.ref, work.keep)))
        flow, task, call = held.flow, held.state, work.call
        cache = self._node.project.tools[call.tool].cache if call.role == "tool" else None
        if cache and not call.wrote:
            return await self._through_cache(flow, task, call, cache)
        return await self._toolbox.invoke(flow, task, call)

    async def _ask(self, held: OpenTask, work: AskModel) -> ev.AnyEvent:
        always = self._node.project.models[work.model].stream
        if not (held.watch == Watch.ALL if always is None else always):
            return await self._models.ask(held.flow, held.state, work)
        with Draft(partial(self._node.store.journal.draft, held.ref, held.lease or "")) as draft:
            return await self._models.ask(held.flow, held.state, work, draft.show)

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
