"""The process that imports a project's modules once, and forks for each isolated call.

Each call gets two processes: one runs the function, and one only watches the time. So the timeout
holds even if the function never lets go of the interpreter, or the worker is frozen.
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
from handrail.executor.attempt import Crash, Unrecordable, require_all_ran
from handrail.executor.isolation import READY, IsolatedCall, IsolatedResult
from handrail.executor.python import awaited, prepared, without_generator
from handrail.sdk import Next, Tool, ToolError, TryAgain
from handrail.sdk.routing import as_json
from handrail.util.json import MAX_PAYLOAD_BYTES, encode

_MOST_PRINTED = 1 << 16

_fork = multiprocessing.get_context("fork")


def serve(control: socket.socket, config: Path, imports: list[str]) -> None:
    try:
        tools = {tool.name: tool for tool in tools_within(list(imported(config, imports)))}
    except ConfigError as error:
        control.sendall(str(error).encode())
        return
    sys.stdout.flush()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So that finished children are reaped.
    control.sendall(READY)
    while lines := socket.recv_fds(control, 1, 1)[1]:  # Until the worker has gone.
        with socket.socket(fileno=lines[0]) as line:
            if os.fork() == 0:
                try:
                    control.close()
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    _watch(line, tools)
                finally:
                    os._exit(0)


def _watch(line: socket.socket, tools: dict[str, Tool]) -> None:
    with line.makefile("rb") as stream:
        order: IsolatedCall = pickle.load(stream)
    with TemporaryFile() as answer, TemporaryFile() as printed:
        runner = _fork.Process(target=_run, args=(order, tools, line, answer, printed))
        runner.start()
        assert runner.pid
        ended = runner.sentinel in wait([runner.sentinel, line], order.deadline - time.monotonic())
        runner.kill()  # First, in case it has not yet made its group.
        with suppress(ProcessLookupError):
            os.killpg(runner.pid, signal.SIGKILL)
        runner.join()
        answer.seek(0)
        printed.seek(0)
        text = printed.read(_MOST_PRINTED).decode(errors="replace")
        if printed.read(1):  # Half of a line may hold half of a secret.
            text = text.rpartition("\n")[0]
        data = answer.read() if runner.exitcode == 0 else b""
        line.sendall(
            pickle.dumps(IsolatedResult(data, text.strip(), runner.exitcode if ended else None))
        )


def _run(
    order: IsolatedCall,
    tools: dict[str, Tool],
    line: socket.socket,
    answer: IO[bytes],
    printed: IO[bytes],
) -> None:
    os.setpgid(0, 0)
    line.close()
    for stream in (sys.stdout, sys.stderr):
        os.dup2(printed.fileno(), stream.fileno())
    outcome: object
    try:
        outcome = _recordable(_call(order, tools))
    except ToolError as error:
        outcome = ToolError(str(error))
    except TryAgain as error:
        outcome = TryAgain(str(error), after=error.after)
    except BaseException as error:
        outcome = Crash.of(error)
    pickle.dump(outcome, answer)
    for written in (answer, sys.stdout, sys.stderr):
        written.flush()
    os._exit(0)  # Without waiting for threads that the function has left behind.


def _call(order: IsolatedCall, tools: dict[str, Tool]) -> object:
    action = tools[order.tool].action(order.role) if order.tool in tools else None
    if action is None or action.python is None:
        raise TryAgain("its code has changed on disk since this worker started")
    if time.monotonic() > order.deadline:
        raise TryAgain("its process started too late")
    result = prepared(action.python, order.offered, order.ctx)()
    if inspect.isawaitable(result) or isinstance(result, Future):
        result = asyncio.run(awaited(result))
    return without_generator(result, order.write)


def _recordable(value: object) -> object:
    try:
        if isinstance(value, Next):
            route = value.compile()
            return Next(route.step, why=route.why, updates=route.updates)
        if len(encode(result := as_json(value))) > MAX_PAYLOAD_BYTES:
            raise ValueError(f"it is over {MAX_PAYLOAD_BYTES} bytes")
    except ValueError as error:
        require_all_ran(value)
        return Unrecordable(str(error))
    return result


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), Path(sys.argv[2]), sys.argv[3:])
