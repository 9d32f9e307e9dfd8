"""Records the commands that belong to no task's journal."""

from handrail.core.values import Json
from handrail.runtime.access import Caller
from handrail.runtime.node import Node
from handrail.store.upkeep import Upkeep


async def record(
    node: Node, caller: Caller, command: str, comment: str | None = None, **about: Json
) -> None:
    """Comes before the command takes effect, so that none goes unrecorded."""
    line = {"type": "command", "command": command, "at": node.now(), "by": caller.name}
    remark = {"comment": comment} if comment else {}
    await Upkeep(node.store.redis).note(caller.tenant, line | about | remark)
