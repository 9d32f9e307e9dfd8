"""Makes forks, which is also how a task that has ended is retried.

A task has at most one real fork, and only once it has ended. So a family is a line, whose last
member knows every write of the others, and no two of them run at once.
"""

import re
import secrets
from dataclasses import dataclass

from msgspec.structs import replace

from handrail.api.messages import Refusal
from handrail.config.program import Program
from handrail.core.model import events as ev
from handrail.engine.auth import Caller
from handrail.engine.context import AppContext
from handrail.engine.submit.store import store_task
from handrail.engine.submit.validate import program_for
from handrail.engine.task_handle import TaskHandle
from handrail.judge import forks
from handrail.judge.forks import ForkPoint
from handrail.store import ref_of
from handrail.store.journal import JournalSlice
from handrail.util.hashing import digest


@dataclass(frozen=True)
class ForkSource:
    app: AppContext
    caller: Caller
    task: TaskHandle
    tail: JournalSlice

    @classmethod
    async def read(cls, app: AppContext, caller: Caller, task_id: str) -> "ForkSource":
        """Raises Refusal."""
        tail = await app.store.journal.read(ref_of(caller.tenant, task_id))
        return cls(app, caller, await TaskHandle.of(app, tail), tail)

    def check(self, point: ForkPoint, dry_run: bool, order_id: str | None) -> Program:
        """What the fork would run: today's definition of the same version. Raises Refusal."""
        state, project, version = self.task.state, self.app.project, self.task.flow.version
        accepted = state.accepted
        if not dry_run:
            if not state.finished:
                raise Refusal("unfinished", "abort the task first, or fork it as a dry run")
            if state.fork and (order_id is None or state.fork.order_id != order_id):
                raise Refusal("forked", f"its work went on as {state.fork.task_id}; use that task")
            forks.require_sound(state, point)
        program = program_for(project, accepted.tenant, accepted.role, accepted.agent, version)
        own = program_for(project, accepted.tenant, self.caller.role, accepted.agent, version)
        if beyond := program.flow.tools.keys() - own.flow.tools.keys():
            raise Refusal("forbidden", f"this task may use {min(beyond)}, and you may not")
        used = {call.tool for call in state.calls.values() if call.role == "tool" and call.started}
        gone = used - program.flow.tools.keys()
        pinned, present = self.task.flow.tools, project.of(accepted.tenant)
        gone |= {n for n in used if not (pinned[n].builtin or present.has(pinned[n]))}
        gone |= {visit.step for visit in state.visits} - program.flow.steps.keys()
        if gone:
            raise Refusal("changed", f"{accepted.agent} no longer has {min(gone)}")
        return program

    async def fork(
        self, point: ForkPoint, dry_run: bool, order_id: str | None, comment: str | None
    ) -> str:
        """The fork's id. Raises Refusal."""
        program, state = self.check(point, dry_run, order_id), self.task.state
        if state.fork and not dry_run:
            return state.fork.task_id
        old, now, by = state.accepted, self.app.now(), self.caller.name
        # The id of a real fork follows from its parent, so of two at once only one is accepted.
        name = digest(old.run_id, dry_run and (order_id or secrets.token_hex(16)))[:8]
        task_id = f"{re.sub('~[0-9a-f]{8}$', '', old.task_id)[:190]}~{name}"
        accepted = replace(
            old,
            task_id=task_id,
            run_id=secrets.token_hex(16),
            flow=program.flow_hash,
            sensitive=tuple(sorted({*old.sensitive, *program.sensitive})),
            forked_from=old.task_id,
            at=now,
        )
        if dry_run:
            accepted = replace(accepted, dry_run=True, reply_to=None, webhook=None, start_at=None)
        history = forks.history(self.tail.events)
        forked = ev.Forked(by, old.task_id, *point, comment, history, at=now)
        lane = None if dry_run else program.lane(old.state)
        await store_task(self.app, program, [accepted, forked], digest(old.run_id, point), lane)
        made = ev.ForkMade(by, task_id, order_id, at=now)
        while not (dry_run or self.task.state.fork):
            await self.task.commit([made], "stay")
        return task_id
