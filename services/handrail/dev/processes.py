"""Runs child processes that never outlive their parent, and finds free ports for them."""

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

_PORTS_PER_BLOCK = 32
_EPHEMERAL_RANGE_FILE = Path("/proc/sys/net/ipv4/ip_local_port_range")

# This script starts a watcher in its process group, and then execs the command. The watcher reads
# a pipe that only the parent holds. When the parent ends, even by SIGKILL, the pipe closes and the
# watcher kills the group.
_LAUNCHER = """exec 3<&0 </dev/null
( { trap '' HUP INT TERM; read -r _ <&3; kill -s KILL 0; } & )
exec "$@" 3<&-"""


class StackError(Exception):
    """The local stack cannot go on. The message is written for the user."""


def is_free(port: int) -> bool:
    with socket.socket() as probe:
        # The servers set this option too, so lingering connections do not make a port busy.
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
    """Returns `preferred` if it is free on loopback, or else another free port.

    A port other than `preferred` is never also returned to another caller, whether in this process
    or in another one that is running.
    """
    with _port_lock:
        for port in chain([preferred] if preferred else [], _own_ports):
            if is_free(port):
                return port
    raise StackError(f"Found no free port on {LOOPBACK}.")


def _claim_ports() -> Iterator[int]:
    """Yields TCP ports that no other Handrail process will pick.

    This process locks a block of consecutive ports until it exits, by binding the first of them for
    UDP. That leaves the port free for TCP.
    """
    # Blocks in the kernel's ephemeral range come last, because an outgoing connection could take
    # such a port while its server is stopped.
    low = high = 0
    if _EPHEMERAL_RANGE_FILE.exists():
        low, high = map(int, _EPHEMERAL_RANGE_FILE.read_text().split())
    starts = list(range(12_000, 32_768, _PORTS_PER_BLOCK))
    random.SystemRandom().shuffle(starts)
    with ExitStack() as claims:
        for start in sorted(starts, key=lambda start: low - _PORTS_PER_BLOCK < start <= high):
            claim = claims.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            try:
                claim.bind((LOOPBACK, start))
            except OSError:
                claim.close()
            else:
                yield from range(start, start + _PORTS_PER_BLOCK)


_own_ports = _claim_ports()
_port_lock = threading.Lock()


class Process:
    """Starts a child process at once, and appends its output to `log`.

    The child has its own session, so Ctrl-C reaches only the parent, which stops children in order.
    `env` is added to the parent's environment, or replaces it if `inherit_env` is false. `grace` is
    how many seconds `stop` waits between SIGTERM and SIGKILL.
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
        self._descendants: set[psutil.Process] = set()
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as output:
            self._log_start = self._log_offset = output.tell()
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
        """Returns the last lines that this child has written."""
        with self.log.open("rb") as log:
            log.seek(max(self._log_start, self.log.stat().st_size - 8192))
            return "\n".join(log.read().decode(errors="replace").splitlines()[-lines:])

    def new_lines(self) -> list[str]:
        """Returns the complete lines that this child has written since the last call."""
        with suppress(FileNotFoundError), self.log.open("rb") as log:
            log.seek(self._log_offset)
            whole, newline, _ = log.read().rpartition(b"\n")
            self._log_offset += len(whole + newline)
            return [line.decode(errors="replace") for line in whole.splitlines()]
        return []

    def wait_until(self, condition: Callable[[], object], what: str, timeout: float = 60) -> None:
        """Waits until `condition` is true. Raises StackError on a timeout or if the child exits.

        `what` completes the error message "did not …", as in "accept connections".
        """
        if not poll(lambda: condition() or not self.alive, timeout):
            raise self._failure(f"did not {what} within {timeout:g} s")
        if not self.alive and not condition():
            raise self._failure(f"exited with code {self._child.returncode} and did not {what}")

    def require_alive(self) -> None:
        if not self.alive:
            raise self._failure(f"died with code {self._child.returncode}")

    def finish(self) -> None:
        """Waits for the child to exit by itself. Raises StackError unless it succeeded."""
        try:
            code = self._child.wait()
        finally:
            self.kill()
        if code != 0:
            raise self._failure(f"exited with code {code}")

    def stop(self) -> int:
        """Sends SIGTERM, waits up to `grace` seconds, and kills what is left.

        Returns the child's exit code.
        """
        try:
            self._record_descendants()
            # Only the child gets SIGTERM, because it may need its descendants to shut down.
            self._child.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(self._grace)
        finally:
            # This also runs on a second Ctrl-C, which cuts the grace period short.
            code = self.kill()
        return code

    def kill(self) -> int:
        """Kills the child and its descendants, waits for them, and returns the exit code."""
        watcher_pipe = self._child.stdin
        assert watcher_pipe is not None
        # The group is killed only once, because afterwards its id may belong to other processes.
        if not watcher_pipe.closed:
            self._record_descendants()
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            watcher_pipe.close()
        for descendant in self._descendants:
            with suppress(psutil.Error):
                descendant.kill()
        poll(lambda: not any(map(is_running, self._descendants)), timeout=5)
        return self._child.wait()

    def _record_descendants(self) -> None:
        # Descendants are recorded while the child is alive. Erlang's subprocesses leave the process
        # group, so they could not be found once the child is gone.
        if self.alive:
            with suppress(psutil.Error):
                self._descendants.update(psutil.Process(self.pid).children(recursive=True))

    def _failure(self, problem: str) -> StackError:
        return StackError(f"{self.name} {problem}. The end of {self.log}:\n{self.tail()}")


def is_running(process: psutil.Process) -> bool:
    """Returns True if the process is alive and not a zombie, which a container may never reap."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def poll(condition: Callable[[], object], timeout: float) -> bool:
    """Returns True if `condition` comes true within `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True
