"""Runs users' functions. Blocking ones get a thread, so that leases are still renewed."""

import asyncio
import copy
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from anyio import CapacityLimiter, to_thread
from pydantic import ValidationError

from handrail.core.values import JsonObject, Millis, explain
from handrail.sdk import Context, Next, ToolError, Workflow
from handrail.sdk.functions import Function
from handrail.toolbox.attempt import Attempt, StillRunning
from handrail.transport import NoReply


@dataclass(frozen=True)
class Finding:
    """What a `reconcile` returned: the write's result, or None if it did not happen."""

    value: object


async def run_tool(function: Function, attempt: Attempt) -> object:
    call = prepared(function, attempt.arguments | attempt.extras, attempt.ctx)
    return await _run(call, attempt.timeout)


def prepared(function: Function, offered: JsonObject, ctx: Context) -> Callable[[], Any]:
    try:
        # A copy, because the originals are what the idempotency key is made of.
        return partial(function.call, **function.bind(copy.deepcopy(offered), ctx))
    except ValidationError as error:
        raise ToolError("; ".join(explain(error))) from None


async def run_rule(workflow: Workflow[Any], step: str, data: JsonObject, timeout: Millis) -> Next:
    rule = workflow.steps[step].does
    assert callable(rule)
    state = workflow.state.model_validate(copy.deepcopy(data), by_name=True)
    answer = await _run(partial(rule, state), timeout)
    if not isinstance(answer, Next):
        raise ToolError(f"a rule must return Next, not {type(answer).__name__}")
    return answer


async def _run(call: Callable[[], Any], timeout: Millis) -> object:
    try:
        async with asyncio.timeout(timeout / 1000) as limit:
            if inspect.iscoroutinefunction(call):
                return await call()
            # A call never queues for a thread, or it could run after its deadline. Unlike asyncio's
            # threads, one of these that is stuck does not keep a drained worker from exiting.
            unlimited = CapacityLimiter(math.inf)
            result = await to_thread.run_sync(call, abandon_on_cancel=True, limiter=unlimited)
            return await result if inspect.isawaitable(result) else result
    except TimeoutError:
        if not limit.expired():
            raise
        late = f"no result within {timeout / 1000:g} s"
        if inspect.iscoroutinefunction(call):
            raise NoReply(late) from None
        raise StillRunning(f"{late}, and the function may still be running") from None
    except (SystemExit, asyncio.CancelledError) as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        # The function's own, which must end neither the worker nor the task's turn.
        raise RuntimeError(f"the function raised {type(error).__name__}") from error
