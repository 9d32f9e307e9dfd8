"""Runs as a process that imports a project's modules once, and forks for each isolated call.

Each call gets two processes: a runner for the function, and a watchdog that kills the runner when
the tool's timeout runs out. So the timeout holds even if the function never releases the GIL, or
the worker is frozen.
"""

import asyncio
import inspect
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import time
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from handrail.config import ConfigError
from handrail.config.flows import tools_within
from handrail.config.project import imported
from handrail.executor.attempt import Crash, Unrecordable, require_finished
from handrail.executor.isolation import READY, IsolatedCall, IsolatedResult
from handrail.executor.python import await_fully, bind_call, exhaust_generator
from handrail.sdk import Next, Tool, ToolError, TryAgain
from handrail.sdk.routing import as_json
from handrail.util.json import MAX_PAYLOAD_BYTES, encode

_MAX_PRINTED_BYTES = 1 << 16

_fork = multiprocessing.get_context("fork")


def serve(control: socket.socket, config: Path, imports: list[str]) -> None:
    """Forks a watchdog for each socket that the worker sends over `control`."""
    try:
        tools = {tool.name: tool for tool in tools_within(list(imported(config, imports)))}
    except ConfigError as error:
        control.sendall(str(error).encode())
        return
    sys.stdout.flush()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps finished watchdogs.
    control.sendall(READY)
    # The loop ends when the worker closes its end of `control`, or dies.
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    control.close()
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    _watch(connection, tools)
                finally:
                    os._exit(0)


def _watch(connection: socket.socket, tools: dict[str, Tool]) -> None:
    """Starts the runner, kills its process group when the call is over, and sends the result."""
    with connection.makefile("rb") as stream:
        call: IsolatedCall = pickle.load(stream)
    with TemporaryFile() as answer, TemporaryFile() as printed:
        runner = _fork.Process(target=_run, args=(call, tools, connection, answer, printed))
        runner.start()
        assert runner.pid
        # The socket becomes readable if the worker closes it, which cancels the call.
        ready = wait([runner.sentinel, connection], call.deadline - time.monotonic())
        ended = runner.sentinel in ready
        runner.kill()  # The runner is killed first, in case it has not yet made its process group.
        with suppress(ProcessLookupError):
            os.killpg(runner.pid, signal.SIGKILL)
        runner.join()
        answer.seek(0)
        printed.seek(0)
        text = printed.read(_MAX_PRINTED_BYTES).decode(errors="replace")
        if printed.read(1):  # Drop a cut-off line, in which half a secret would escape redaction.
            text = text.rpartition("\n")[0]
        data = answer.read() if runner.exitcode == 0 else b""
        connection.sendall(
            pickle.dumps(IsolatedResult(data, text.strip(), runner.exitcode if ended else None))
        )


def _run(
    call: IsolatedCall,
    tools: dict[str, Tool],
    connection: socket.socket,
    answer: IO[bytes],
    printed: IO[bytes],
) -> None:
    """Calls the function in the runner process, and pickles its outcome into `answer`."""
    os.setpgid(0, 0)
    connection.close()
    for stream in (sys.stdout, sys.stderr):
        os.dup2(printed.fileno(), stream.fileno())
    outcome: object
    try:
        outcome = _recordable(_call_function(call, tools))
    except ToolError as error:
        outcome = ToolError(str(error))
    except TryAgain as error:
        outcome = TryAgain(str(error), after=error.after)
    except BaseException as error:
        outcome = Crash.of(error)
    pickle.dump(outcome, answer)
    for written in (answer, sys.stdout, sys.stderr):
        written.flush()
    os._exit(0)  # This does not wait for any threads that the function has left behind.


def _call_function(call: IsolatedCall, tools: dict[str, Tool]) -> object:
    action = tools[call.tool].action(call.role) if call.tool in tools else None
    if action is None or action.python is None:
        raise TryAgain("its code has changed on disk since this worker started")
    if time.monotonic() > call.deadline:
        raise TryAgain("its process started too late")
    result = bind_call(action.python, call.arguments, call.ctx)()
    if inspect.isawaitable(result) or isinstance(result, Future):
        result = asyncio.run(await_fully(result))
    return exhaust_generator(result, call.write)


def _recordable(value: object) -> object:
    """Returns the result as plain data that the worker can unpickle, or an Unrecordable."""
    try:
        if isinstance(value, Next):
            route = value.compile()
            return Next(route.step, why=route.why, updates=route.updates)
        if len(encode(result := as_json(value))) > MAX_PAYLOAD_BYTES:
            raise ValueError(f"it is over {MAX_PAYLOAD_BYTES} bytes")
    except ValueError as error:
        require_finished(value)
        return Unrecordable(str(error))
    return result


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), Path(sys.argv[2]), sys.argv[3:])
