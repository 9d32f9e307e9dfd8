"""Creates forks. A finished task is also retried by forking it.

Apart from dry runs, a task can be forked only once, and only after it has ended. A task and its
forks thus form a chain: no two of them run at once, and the last one's journal includes every write
that the others made.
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
    """A task that a caller wants to fork, with its journal."""

    app: AppContext
    caller: Caller
    task: TaskHandle
    journal: JournalSlice

    @classmethod
    async def read(cls, app: AppContext, caller: Caller, task_id: str) -> "ForkSource":
        """Reads the task. Raises Refusal if there is none."""
        journal = await app.store.journal.read(ref_of(caller.tenant, task_id))
        return cls(app, caller, await TaskHandle.of(app, journal), journal)

    def check(self, point: ForkPoint, dry_run: bool, order_id: str | None) -> Program:
        """Returns the program that the fork would run.

        This is the current configuration's definition of the task's agent or workflow, at the
        version that the task ran. Raises Refusal if this caller cannot fork the task at `point`.
        """
        state, project, version = self.task.state, self.app.project, self.task.flow.version
        accepted = state.accepted
        if not dry_run:
            if not state.finished:
                raise Refusal("unfinished", "abort the task first, or fork it as a dry run")
            if state.fork and (order_id is None or state.fork.order_id != order_id):
                raise Refusal(
                    "forked", f"it has already been forked as {state.fork.task_id}; use that task"
                )
            forks.require_sound(state, point)
        program = program_for(project, accepted.tenant, accepted.role, accepted.agent, version)
        callers_program = program_for(
            project, accepted.tenant, self.caller.role, accepted.agent, version
        )
        if forbidden := program.flow.tools.keys() - callers_program.flow.tools.keys():
            raise Refusal("forbidden", f"this task may use {min(forbidden)}, and you may not")
        used = {call.tool for call in state.calls.values() if call.role == "tool" and call.started}
        removed = used - program.flow.tools.keys()
        snapshot_tools, tenant_project = self.task.flow.tools, project.of(accepted.tenant)
        removed |= {
            n
            for n in used
            if not (snapshot_tools[n].builtin or tenant_project.has(snapshot_tools[n]))
        }
        removed |= {visit.step for visit in state.visits} - program.flow.steps.keys()
        if removed:
            raise Refusal("changed", f"{accepted.agent} no longer has {min(removed)}")
        return program

    async def fork(
        self, point: ForkPoint, dry_run: bool, order_id: str | None, comment: str | None
    ) -> str:
        """Creates the fork and returns its id. Raises Refusal as `check` does.

        If the same command has already created the fork, returns the id of that fork.
        """
        program, state = self.check(point, dry_run, order_id), self.task.state
        if state.fork and not dry_run:
            return state.fork.task_id
        parent, now, by = state.accepted, self.app.now(), self.caller.name
        # The fork's id is derived from its parent alone, so two concurrent commands create the same
        # task. Only a dry run's id also depends on the command, since a task may have many.
        suffix = digest(parent.run_id, dry_run and (order_id or secrets.token_hex(16)))[:8]
        task_id = f"{re.sub('~[0-9a-f]{8}$', '', parent.task_id)[:190]}~{suffix}"
        accepted = replace(
            parent,
            task_id=task_id,
            run_id=secrets.token_hex(16),
            flow=program.flow_hash,
            sensitive=tuple(sorted({*parent.sensitive, *program.sensitive})),
            forked_from=parent.task_id,
            at=now,
        )
        if dry_run:
            accepted = replace(accepted, dry_run=True, reply_to=None, webhook=None, start_at=None)
        history = forks.history(self.journal.events)
        forked = ev.Forked(by, parent.task_id, *point, comment, history, at=now)
        serial_key = None if dry_run else program.serial_key(parent.state)
        await store_task(
            self.app, program, [accepted, forked], digest(parent.run_id, point), serial_key
        )
        made = ev.ForkMade(by, task_id, order_id, at=now)
        # Record the fork in the parent's journal. A commit that conflicts with another updates
        # `self.task.state`, so the loop ends once this command or another has recorded the fork.
        while not (dry_run or self.task.state.fork):
            await self.task.commit([made], "stay")
        return task_id
