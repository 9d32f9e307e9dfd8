"""Defines the values that both Python and the Lua scripts use.

`redis/scripts.py` replaces each name in `LUA_CONSTANTS` with its value when it builds a script.
"""

from enum import IntEnum


class Watch(IntEnum):
    """Says which of a task's commits Redis announces to the replicas that watch the task.

    This is the task's "watch level". It is raised when a client waits for the task or streams it.
    """

    NONE = 0
    PARK_OR_FINISH = 1
    ALL = 2


# The index of the tasks that have an open request.
OPEN_REQUESTS_INDEX = "asking"

# The pub/sub channels. `notifications.py` describes their messages.
CHANGES_CHANNEL = "changes"
NUDGES_CHANNEL = "nudges"
DELIVERIES_CHANNEL = "errands"

LUA_CONSTANTS: dict[str, int | str] = {
    "WATCH_PARK_OR_FINISH": Watch.PARK_OR_FINISH,
    "WATCH_ALL": Watch.ALL,
    "OPEN_REQUESTS_INDEX": OPEN_REQUESTS_INDEX,
    "CHANGES_CHANNEL": CHANGES_CHANNEL,
    "NUDGES_CHANNEL": NUDGES_CHANNEL,
    "DELIVERIES_CHANNEL": DELIVERIES_CHANNEL,
}
