"""Records the commands that belong to no task's journal."""

from handrail.engine.auth import Caller
from handrail.engine.context import AppContext
from handrail.util.json import Json


async def record(
    app: AppContext, caller: Caller, command: str, comment: str | None = None, **details: Json
) -> None:
    """Appends a command to the tenant's audit log.

    Call this before the command takes effect, so that a crash cannot leave it unrecorded.
    """
    entry = {"type": "command", "command": command, "at": app.now(), "by": caller.name}
    remark = {"comment": comment} if comment else {}
    await app.store.admin.append_audit_log(caller.tenant, entry | details | remark)
