"""Erases one task because a person asks, ahead of retention."""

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

# A task that has just ended has its result in the outbox for a moment more.
_outwaiting_delivery = retry(
    retry=retry_if_result(lambda fate: fate == "delivering"),
    wait=wait_fixed(0.05),
    stop=stop_after_delay(1),
    retry_error_callback=lambda _: "delivering",
)


async def erase(app: AppContext, caller: Caller, task_id: str, order: EraseOrder) -> Erased:
    """Erase a task; with `order.force`, even one with an unsettled write. Raises Refusal."""
    admin_store = app.store.admin
    task = await TaskHandle.read(app, ref_of(caller.tenant, task_id))
    state, accepted = task.state, task.state.accepted
    if not state.finished:
        way_on = "it is stopping, and explain says what it waits for" if state.stop else None
        raise Refusal("unfinished", f"the task has not ended; {way_on or 'abort it first'}")
    write = unsettled(state)
    if write and not (order.force and order.comment):
        detail = (
            f"{write.name} is not settled, and this journal is the only record of it; "
            "find out what happened, then erase it with force and a comment that says so"
        )
        raise Refusal("write_unsettled", detail)
    # The audit trail names what was left open, but not its arguments, which are to be erased.
    left = {
        "unsettled": write and write.name,
        "not_undone": [effect.tool for effect in state.finished.not_undone],
    }
    about = {"task_id": accepted.task_id} | {key: names for key, names in left.items() if names}
    await record(app, caller, "erase", order.comment, **about)
    await app.store.result_cache.delete(
        [cache_key(accepted, c) for c in state.calls.values() if not c.wrote]
    )
    letters = message_ids(state, task.version)
    match await _outwaiting_delivery(admin_store.erase)(task.ref, task.version, True, letters):
        case "changed":
            raise Refusal("changed", "the task changed just now; look at it, and try again")
        case "delivering":
            raise Refusal("delivering", "its result or a card is still to be delivered; try later")
    relatives = (accepted.forked_from, state.fork.task_id if state.fork else None)
    return Erased(
        task_id=accepted.task_id,
        relatives=list(filter(None, relatives)),
    )


def unsettled(task: TaskState) -> Call | None:
    """A write of unknown outcome, or an undo that neither went through nor was waived."""
    undos = (task.calls.get(effect.undo_id) for effect in task.standing)
    unfinished = (undo for undo in undos if undo and undo.phase != "skipped")
    return task.unsettled_write or next(unfinished, None)
