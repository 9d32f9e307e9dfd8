"""Finds out whether a process on this machine has ended, with all that it started."""

import atexit
import fcntl
import os
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

_PREFIX = "handrail-worker-"
_VARIABLE = "HANDRAIL_WORKER_PROCESS"


@cache
def this_process() -> str | None:
    """Returns a name that other processes on this machine can pass to `has_ended`.

    The process locks a file of that name until it ends. Its forks share the lock, and the programs
    that it starts inherit the name in their environment.
    """
    try:
        descriptor, path = tempfile.mkstemp(prefix=_PREFIX)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    except OSError:
        return None
    atexit.register(Path(path).unlink, missing_ok=True)
    os.environ[_VARIABLE] = name = Path(path).name.removeprefix(_PREFIX)
    return name


def has_ended(name: str) -> bool:
    """Returns True if the process, and all that it started, are known to be gone."""
    try:
        with Path(tempfile.gettempdir(), _PREFIX + name).open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    # The lock is still held, or there is no file: the process ran on another machine, or it exited
    # normally and deleted the file.
    except OSError:
        return False
    return not any_process_has(_VARIABLE, name)


def any_process_has(variable: str, value: str) -> bool:
    """Returns True if any running process was started with `variable` set to `value`."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(variable) == value:
                return True
    return False
