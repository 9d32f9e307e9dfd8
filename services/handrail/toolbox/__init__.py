"""Performs one attempt of a call, and says honestly what is known of its outcome."""

import logging
from collections.abc import Callable

from msgspec.structs import replace

from handrail.config import Project
from handrail.core.call import is_write, tool_of
from handrail.core.events import CallFailed, CallOutcome, CallSucceeded, CallUnknown
from handrail.core.flow import Flow
from handrail.core.prompts import render
from handrail.core.state import Call, TaskState
from handrail.core.values import (
    MAX_PAYLOAD_BYTES,
    Instant,
    Json,
    as_text,
    encode,
    shorten,
    to_datetime,
)
from handrail.sdk import Context, Next, ToolError, TryAgain
from handrail.sdk.routing import as_json
from handrail.toolbox import http, python
from handrail.transport import NoReply, NotSent, Transport

log = logging.getLogger(__name__)

_BUGS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)
_LONGEST_PAUSE = 30 * 86_400


class Toolbox:
    def __init__(self, project: Project, transport: Transport, now: Callable[[], Instant]) -> None:
        self._project, self._transport, self._now = project, transport, now

    async def invoke(self, flow: Flow, task: TaskState, call: Call) -> CallOutcome:
        write = is_write(flow, call)
        if write and call.intent and self._now() > call.intent.send_by:
            error = "its deadline passed before it could be sent"
            return CallFailed(call.id, call.attempt, error, retryable=True, charged=False)
        try:
            outcome = _success(call, await self._run(flow, task, call), write)
        except ToolError as error:
            return CallFailed(call.id, call.attempt, _message(error))
        except (TryAgain, NotSent) as error:
            after = min(max(0, error.after), _LONGEST_PAUSE) if isinstance(error, TryAgain) else 0
            return CallFailed(call.id, call.attempt, _message(error), True, round(after * 1000))
        except Exception as error:
            detail = _message(error)
            if not isinstance(error, NoReply):
                extra = {"event": "tool_raised", "task_id": task.accepted.task_id}
                log.exception("%s raised", call.tool, extra=extra)
                detail = shorten(f"{type(error).__name__}: {detail}", 200)
            if write:
                later = isinstance(error, python.StillRunning)
                return CallUnknown(call.id, call.attempt, detail, may_land_later=later)
            return CallFailed(call.id, call.attempt, detail, not isinstance(error, _BUGS))
        return self._cleaned(call, outcome) if call.role == "tool" else outcome

    def _cleaned(self, call: Call, outcome: CallOutcome) -> CallOutcome:
        clean = self._project.tools[call.tool].clean
        if clean is None or not isinstance(outcome, CallSucceeded) or outcome.result is None:
            return outcome
        result = as_json(outcome.result)
        try:
            text = (
                clean(result)
                if callable(clean)
                else render(clean, {"result": result, "arguments": call.arguments})
            )
            return replace(outcome, cleaned=as_text(as_json(text))[:MAX_PAYLOAD_BYTES])
        except Exception:  # The call has succeeded, and the raw result will do.
            log.exception("the cleaner of %s raised", call.tool, extra={"event": "cleaner_raised"})
            return outcome

    async def _run(self, flow: Flow, task: TaskState, call: Call) -> object:
        timeout = tool_of(flow, call).timeout
        if call.role == "rule":
            workflow = self._project.versions[flow.name, flow.version].workflow
            assert workflow
            return await python.run_rule(workflow, call.tool, task.values.data, timeout)
        action = self._project.tools[call.tool].action(call.role)
        assert action
        subject = task.calls[call.of] if call.of else call
        ctx = self._context(task, call, subject if call.role != "undo" else call)
        extras: dict[str, Json] = {"arguments": call.arguments} if call.of else {}
        if call.role == "undo":
            extras["result"] = subject.value
        if action.http:
            request = http.Request(action.http, call.arguments, extras, ctx)
            keyed = is_write(flow, call) or call.role == "reconcile"
            return await http.send(self._transport, request, keyed, is_write(flow, call), timeout)
        assert action.python
        found = await python.run_tool(action.python, call.arguments | extras, ctx, timeout)
        return python.Finding(found) if call.role == "reconcile" else found

    def _context(self, task: TaskState, call: Call, keyed: Call) -> Context:
        accepted = task.accepted
        return Context(
            accepted.tenant,
            accepted.task_id,
            task.key(keyed),
            call.attempt,
            accepted.requester,
            {fact.source: as_json(fact.data) for fact in accepted.context},
            lambda: to_datetime(self._now()),
        )


def _success(call: Call, value: object, write: bool) -> CallOutcome:
    answer = value.value if isinstance(value, python.Finding) else value
    try:
        route = answer.compile() if isinstance(answer, Next) else None
        result = None if route else as_json(answer)
        if isinstance(value, python.Finding):
            result = {"happened": answer is not None and answer is not False, "result": result}
        if len(encode([result, route])) > MAX_PAYLOAD_BYTES:
            raise ValueError(f"it is over {MAX_PAYLOAD_BYTES} bytes")
    except ValueError as error:
        problem = f"its result cannot be recorded: {_message(error)}"
        if write:  # It happened all the same, and must not look like a failure.
            return CallSucceeded(call.id, call.attempt, f"Done, but {problem}")
        return CallFailed(call.id, call.attempt, problem)
    return CallSucceeded(call.id, call.attempt, result, route)


def _message(error: Exception) -> str:
    return shorten(str(error), 500).encode(errors="replace").decode()
