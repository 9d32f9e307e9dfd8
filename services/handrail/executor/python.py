"""Runs users' functions. Blocking ones get a thread, so that leases are still renewed."""

import asyncio
import concurrent.futures
import inspect
import math
from collections.abc import AsyncGenerator, Callable, Generator
from dataclasses import dataclass
from functools import partial
from typing import Any

from anyio import CapacityLimiter, to_thread
from pydantic import ValidationError
from pydantic_core import to_json

from handrail.core.model.state import StateValues
from handrail.executor.attempt import Attempt, Crash, TooLate
from handrail.http_client import StillRunning
from handrail.sdk import Context, Next, Tool, ToolError, TryAgain, Workflow
from handrail.sdk.functions import Function
from handrail.sdk.workflows import ReadTracker
from handrail.util.errors import describe_errors
from handrail.util.json import MAX_PAYLOAD_BYTES, JsonObject
from handrail.util.time import Millis

# Keeps the asyncio task of each function alive until it ends. A function that ignores cancellation
# runs on after `_run` returns, and asyncio holds only a weak reference to it.
_running: set[asyncio.Task[object]] = set()


@dataclass(frozen=True)
class ReconcileResult:
    """Holds what a `reconcile` returned: the write's result, or None if it did not happen."""

    value: object


@dataclass(frozen=True)
class RuleResult:
    """Holds what a rule returned, and the state fields that it read if those are known."""

    value: Next
    read: tuple[str, ...] | None


async def run_tool(function: Function, arguments: JsonObject, attempt: Attempt) -> object:
    call = bind_call(function, arguments, attempt.ctx)
    return await _run(call, attempt.timeout, attempt.write, attempt.require_on_time)


def input_for(tool: Tool, function: Function, attempt: Attempt) -> JsonObject:
    """Returns the input that the function's validators will turn into the attempt's arguments.

    Raises ToolError if `attempt.is_binding` requires exactly those arguments, but the defaults or
    validators have changed so that no input produces them.
    """
    if attempt.role != "tool":
        given = {
            n: v for n, v in attempt.arguments.items() if v is not None or n in attempt.unresolved
        }
        if tool.python:
            # Where a parameter has the same type in the companion and in its tool, pass the value
            # from before validation. Otherwise the type's validators would be applied twice.
            raw = tool.python.input_for(attempt.unresolved, attempt.arguments) or attempt.unresolved
            given |= {
                n: v for n, v in raw.items() if tool.python.hints.get(n) == function.hints.get(n)
            }
        return given | attempt.extras
    if not attempt.is_binding:
        return attempt.unresolved
    found = function.input_for(attempt.unresolved, attempt.arguments)
    if found is None:
        raise ToolError("its defaults or validators have changed since its arguments were checked")
    return found


def bind_call(function: Function, arguments: JsonObject, ctx: Context) -> Callable[[], Any]:
    """Validates the arguments, and binds them to the function. Raises ToolError if invalid."""
    try:
        return partial(function.call, **function.bind(arguments, ctx))
    except ValidationError as error:
        raise ToolError("; ".join(describe_errors(error))) from None


async def run_rule(
    workflow: Workflow[Any], step: str, values: StateValues, timeout: Millis
) -> object:
    rule = workflow.steps[step].does
    assert callable(rule)
    state = workflow.typed_state(values)
    with ReadTracker(state) as tracker:
        answer = await _run(partial(rule, state), timeout, False, lambda: None)
    if not isinstance(answer, Next | Crash):
        raise ToolError(f"a rule must return Next, not {type(answer).__name__}")
    return RuleResult(answer, tracker.fields) if isinstance(answer, Next) else answer


async def run_cleaner(call: Callable[[], Any], timeout: Millis) -> object:
    text = await _run(call, timeout, False, lambda: None)
    if isinstance(text, Crash):
        raise RuntimeError(text.summary)
    return text


async def await_fully(result: object) -> object:
    """Awaits a result until it is a plain value, in case the function returned unfinished work."""
    if isinstance(result, concurrent.futures.Future):
        result = asyncio.wrap_future(result)
    return await await_fully(await result) if inspect.isawaitable(result) else result


def exhaust_generator(result: object, write: bool) -> object:
    """Returns the items of a read's generator as a list. Any other result is returned unchanged.

    Raises TypeError if a write returns a generator, or any call returns an async generator, because
    the generator's code has not run. A generator function can get this far if a decorator hides it.
    """
    if isinstance(result, Generator) and not write:
        return _items_of(result)
    if isinstance(result, Generator | AsyncGenerator):
        raise TypeError("it returned a generator, which was not run; use return in place of yield")
    return result


def _items_of(generator: Generator[object, None, None]) -> list[object]:
    """Returns the generator's items, as long as they fit in a result.

    Raises ToolError as soon as they are too large, because the generator may never end.
    """
    items: list[object] = []
    size = 0
    for item in generator:
        items.append(item)
        if (size := size + len(to_json(item, fallback=str)) + 1) > MAX_PAYLOAD_BYTES:
            raise ToolError(f"it has yielded over {MAX_PAYLOAD_BYTES} bytes")
    return items


async def _run(
    call: Callable[[], Any], timeout: Millis, write: bool, require_on_time: Callable[[], None]
) -> object:
    """Returns the function's result or a Crash. Raises StillRunning at the timeout.

    The function gets its own asyncio task, so that it cannot hold up the caller by ignoring
    cancellation.
    """
    _running.add(task := asyncio.create_task(_outcome(call, write, require_on_time)))
    task.add_done_callback(_running.discard)
    try:
        await asyncio.wait([task], timeout=timeout / 1000)
    finally:
        task.cancel()
    if not task.done() or task.cancelled():
        # The function may still be running: cancelling does not stop a thread or a child process,
        # and even an async function may have started one.
        message = f"no result within {timeout / 1000:g} s"
        raise StillRunning(f"{message}, and the function may still be running")
    if isinstance(outcome := task.result(), _ExpectedError):
        raise outcome.error
    return outcome


@dataclass(frozen=True)
class _ExpectedError:
    """Carries an exception that means that the call had no effect, for `_run` to raise again."""

    error: Exception


async def _outcome(
    call: Callable[[], Any], write: bool, require_on_time: Callable[[], None]
) -> object:
    def begin() -> object:
        try:
            require_on_time()
            return exhaust_generator(call(), write)
        except BaseException as error:
            return _wrap_error(error)

    try:
        if inspect.iscoroutinefunction(call):
            return exhaust_generator(await await_fully(begin()), write)
        # The number of threads is unlimited, because a write that waited for one could miss its
        # `send_by` time.
        unlimited = CapacityLimiter(math.inf)
        result = await to_thread.run_sync(begin, abandon_on_cancel=True, limiter=unlimited)
        return exhaust_generator(await await_fully(result), write)
    except BaseException as error:  # This includes SystemExit and a Rust extension's panic.
        return _wrap_error(error)


def _wrap_error(error: BaseException) -> _ExpectedError | Crash:
    return (
        _ExpectedError(error)
        if isinstance(error, ToolError | TryAgain | TooLate)
        else Crash.of(error)
    )
