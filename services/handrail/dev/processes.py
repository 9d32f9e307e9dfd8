"""Child processes that never outlive their parent, and ports for them to listen on."""

import os
import random
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path
from typing import Self

import psutil

LOOPBACK = "127.0.0.1"

_BLOCK = 32
_EPHEMERAL = Path("/proc/sys/net/ipv4/ip_local_port_range")

# Becomes the command, leaving a watcher in its process group. The watcher reads a pipe that only
# the parent holds, so however the parent ends, SIGKILL included, the group ends with it.
_LAUNCHER = """exec 3<&0 </dev/null
( { trap '' HUP INT TERM; read -r _ <&3; kill -s KILL 0; } & )
exec "$@" 3<&-"""


class StackError(Exception):
    """The local stack cannot go on. The message is written for the user."""


def is_free(port: int) -> bool:
    with socket.socket() as probe:
        # As the servers do: connections lingering from an earlier run do not hold the port.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((LOOPBACK, port))
        except OSError:
            return False
    return True


def accepts_connections(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def free_port(preferred: int | None = None) -> int:
    """`preferred` if it is free on loopback, or else a free port that no other call, in this
    process or another, is given."""
    with _choosing:
        if port := next(filter(is_free, chain([preferred] if preferred else [], _own_ports)), None):
            return port
    raise StackError(f"Found no free port on {LOOPBACK}.")


def _claim_ports() -> Iterator[int]:
    """Ports from blocks that are this process's for as long as it lives.

    A block is claimed by holding its first port for UDP, which hinders no TCP server.
    """
    # An outgoing connection could take an ephemeral port while its server is down.
    low, high = map(int, _EPHEMERAL.read_text().split()) if _EPHEMERAL.exists() else (0, 0)
    starts = list(range(12_000, 32_768, _BLOCK))
    random.SystemRandom().shuffle(starts)
    with ExitStack() as claims:
        for start in sorted(starts, key=lambda start: low - _BLOCK < start <= high):
            claim = claims.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            try:
                claim.bind((LOOPBACK, start))
            except OSError:
                claim.close()
            else:
                yield from range(start, start + _BLOCK)


_own_ports, _choosing = _claim_ports(), threading.Lock()


class Process:
    """A child, started at once, whose output is appended to `log`.

    It has its own session, so Ctrl-C reaches only the parent, which stops children in order.
    `env` is laid over the parent's environment, or replaces it if `inherit_env` is false.
    """

    def __init__(
        self,
        command: Sequence[str | Path],
        *,
        log: Path,
        env: Mapping[str, str] | None = None,
        inherit_env: bool = True,
        cwd: Path | None = None,
        name: str | None = None,
        grace: float = 10,
    ) -> None:
        self.name = name or Path(command[0]).name
        self.log = log
        self._grace = grace
        self._helpers: set[psutil.Process] = set()
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as output:
            self._log_start = self._log_read = output.tell()
            self._child = subprocess.Popen(
                ["/bin/sh", "-c", _LAUNCHER, "handrail", *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={**(os.environ if inherit_env else {}), **(env or {})},
                cwd=cwd,
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    def tail(self, lines: int = 20) -> str:
        """The end of what this child has written."""
        with self.log.open("rb") as log:
            log.seek(max(self._log_start, self.log.stat().st_size - 8192))
            return "\n".join(log.read().decode(errors="replace").splitlines()[-lines:])

    def new_lines(self) -> list[str]:
        """The whole lines that this child has written since the last call."""
        with suppress(FileNotFoundError), self.log.open("rb") as log:
            log.seek(self._log_read)
            whole, newline, _ = log.read().rpartition(b"\n")
            self._log_read += len(whole + newline)
            return [line.decode(errors="replace") for line in whole.splitlines()]
        return []

    def wait_until(self, condition: Callable[[], object], what: str, timeout: float = 60) -> None:
        """Poll `condition`. `what` completes "waiting for it to", as in "accept connections"."""
        if not poll(lambda: condition() or not self.alive, timeout):
            raise self._failure(f"did not {what} within {timeout:g} s")
        if not self.alive and not condition():
            raise self._failure(f"exited with code {self._child.returncode} and did not {what}")

    def require_alive(self) -> None:
        if not self.alive:
            raise self._failure(f"died with code {self._child.returncode}")

    def finish(self) -> None:
        """Wait for a child that ends by itself, and raise unless it succeeded."""
        try:
            code = self._child.wait()
        finally:
            self.kill()
        if code != 0:
            raise self._failure(f"exited with code {code}")

    def stop(self) -> int:
        """Send SIGTERM, allow the grace period, kill what is left and return the exit code."""
        try:
            self._note_helpers()
            # To the child alone, which may need its helpers while it winds down.
            self._child.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(self._grace)
        finally:
            # Also reached on a second Ctrl-C, which cuts the grace period short.
            code = self.kill()
        return code

    def kill(self) -> int:
        """Send SIGKILL to the whole tree, wait until it is gone and return the exit code."""
        lifeline = self._child.stdin
        assert lifeline is not None
        # Only once: afterwards the group's number may be someone else's.
        if not lifeline.closed:
            self._note_helpers()
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            lifeline.close()
        for helper in self._helpers:
            with suppress(psutil.Error):
                helper.kill()
        poll(lambda: not any(map(is_running, self._helpers)), timeout=5)
        return self._child.wait()

    def _note_helpers(self) -> None:
        # Erlang's helpers leave the process group, and cannot be traced once their parent is gone.
        if self.alive:
            with suppress(psutil.Error):
                self._helpers.update(psutil.Process(self.pid).children(recursive=True))

    def _failure(self, problem: str) -> StackError:
        return StackError(f"{self.name} {problem}. The end of {self.log}:\n{self.tail()}")


def is_running(process: psutil.Process) -> bool:
    """Zombies do not count: in a container, nothing may ever reap an orphan."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def poll(condition: Callable[[], object], timeout: float) -> bool:
    """Whether `condition` came true within `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True
