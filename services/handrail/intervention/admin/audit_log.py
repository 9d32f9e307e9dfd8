"""Records the commands that belong to no task's journal."""

from handrail.engine.auth import Caller
from handrail.engine.context import AppContext
from handrail.util.json import Json


async def record(
    app: AppContext, caller: Caller, command: str, comment: str | None = None, **about: Json
) -> None:
    """Comes before the command takes effect, so that none goes unrecorded."""
    line = {"type": "command", "command": command, "at": app.now(), "by": caller.name}
    remark = {"comment": comment} if comment else {}
    await app.store.admin.append_audit_log(caller.tenant, line | about | remark)
