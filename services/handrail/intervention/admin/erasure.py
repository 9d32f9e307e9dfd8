"""Erases one task on an operator's command, without waiting for its retention period to end."""

from tenacity import retry, retry_if_result, stop_after_delay, wait_fixed

from handrail.api.admin import Erased, EraseOrder
from handrail.api.messages import Refusal
from handrail.core.model.state import Call, TaskState, cache_key
from handrail.engine.auth import Caller
from handrail.engine.context import AppContext
from handrail.engine.outgoing import message_ids
from handrail.engine.task_handle import TaskHandle
from handrail.intervention.admin.audit_log import record
from handrail.store import ref_of

# A task that has just ended still has its result in the outbox for a moment, so erasure waits.
_retry_while_delivering = retry(
    retry=retry_if_result(lambda result: result == "delivering"),
    wait=wait_fixed(0.05),
    stop=stop_after_delay(1),
    retry_error_callback=lambda _: "delivering",
)


async def erase(app: AppContext, caller: Caller, task_id: str, command: EraseOrder) -> Erased:
    """Erases a finished task. Raises Refusal if the task cannot be erased.

    A task with an unsettled write is erased only if the command has `force` and a comment.
    """
    admin_store = app.store.admin
    task = await TaskHandle.read(app, ref_of(caller.tenant, task_id))
    state, accepted = task.state, task.state.accepted
    if not state.finished:
        advice = "it is stopping, and explain says what it waits for" if state.stop else None
        raise Refusal("unfinished", f"the task has not ended; {advice or 'abort it first'}")
    write = unsettled_call(state)
    if write and not (command.force and command.comment):
        detail = (
            f"{write.name} is not settled, and this journal is the only record of it; "
            "find out what happened, then erase it with force and a comment that says so"
        )
        raise Refusal("write_unsettled", detail)
    # The audit log names the tools whose writes are unsettled or were not undone. It leaves out
    # their arguments, which are erased with the task.
    left_open = {
        "unsettled": write and write.name,
        "not_undone": [effect.tool for effect in state.finished.not_undone],
    }
    details = {"task_id": accepted.task_id} | {
        key: names for key, names in left_open.items() if names
    }
    await record(app, caller, "erase", command.comment, **details)
    await app.store.result_cache.delete(
        [cache_key(accepted, c) for c in state.calls.values() if not c.wrote]
    )
    outbox_ids = message_ids(state, task.version)
    match await _retry_while_delivering(admin_store.erase)(
        task.ref, task.version, True, outbox_ids
    ):
        case "changed":
            raise Refusal("changed", "the task changed during the erasure; check it and try again")
        case "delivering":
            raise Refusal("delivering", "its result or a card is still to be delivered; try later")
    relatives = (accepted.forked_from, state.fork.task_id if state.fork else None)
    return Erased(
        task_id=accepted.task_id,
        relatives=list(filter(None, relatives)),
    )


def unsettled_call(task: TaskState) -> Call | None:
    """Returns a write of unknown outcome, or an undo that neither succeeded nor was skipped."""
    undos = (task.calls.get(effect.undo_id) for effect in task.writes_in_effect)
    unfinished = (undo for undo in undos if undo and undo.phase != "skipped")
    return task.unsettled_write or next(unfinished, None)
