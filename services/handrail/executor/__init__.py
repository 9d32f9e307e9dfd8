"""Performs one attempt of a call, and says honestly what is known of its outcome."""

import asyncio
import logging
import os
from collections.abc import Callable
from functools import cached_property, partial
from importlib import import_module

from msgspec.structs import replace

from handrail.config import Project
from handrail.core.calls.machine import is_write, tool_of
from handrail.core.model.events import CallFailed, CallOutcome, CallSucceeded, CallUnknown
from handrail.core.model.flow import Flow
from handrail.core.model.state import Call, TaskState
from handrail.executor import http, isolation, python, secrets
from handrail.executor.attempt import (
    Attempt,
    Crash,
    TooLate,
    Unrecordable,
    place_of,
    require_all_ran,
)
from handrail.executor.pool import ResourcePool
from handrail.executor.secrets import Redactor
from handrail.http_client import HttpClient, NoReply, NotSent, StillRunning
from handrail.sdk import Context, Next, ToolError, TryAgain
from handrail.sdk.routing import as_json
from handrail.telemetry import spans
from handrail.util.jinja import render
from handrail.util.json import MAX_PAYLOAD_BYTES, Json, as_text, encode
from handrail.util.text import shorten
from handrail.util.time import Instant, to_datetime

__all__ = ["ResourcePool", "ToolExecutor"]

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 30 * 86_400


class ToolExecutor:
    """Serves one configuration. What must outlive that belongs to the transport and the keeper."""

    def __init__(
        self,
        project: Project,
        http_client: HttpClient,
        now: Callable[[], Instant],
        pool: ResourcePool | None = None,
    ) -> None:
        self._project, self._http_client, self._now = project, http_client, now
        self._pool = pool or ResourcePool()
        self._redactors: dict[str, Redactor] = {}

    async def invoke(self, flow: Flow, task: TaskState, call: Call) -> CallOutcome:
        attempt = self._attempt(flow, task, call)
        if attempt.write and not call.wrote:
            why = "it was begun as a read and interrupted, and a deploy has made it a write"
            return CallUnknown(call.id, call.attempt, why, charged=False, may_land_later=True)
        try:
            attempt.require_on_time()
            if attempt.write and call.role == "tool":
                _require_nothing_redacted(task, call)
            value = await self._run(flow, task, attempt)
            if not isinstance(value, Crash):
                return await self._cleaned(call, attempt, _success(call, attempt, value))
        except TooLate:
            late = "its deadline passed before it could be sent"
            return CallFailed(call.id, call.attempt, late, retryable=True, charged=False)
        except ToolError as error:
            if place := place_of(error):
                _note_raised("ToolError", place)
            return CallFailed(call.id, call.attempt, _message(attempt, error))
        except (TryAgain, NotSent) as error:
            after = min(max(0, error.after), _LONGEST_PAUSE) if isinstance(error, TryAgain) else 0
            why = _message(attempt, error)
            return CallFailed(call.id, call.attempt, why, True, round(after * 1000))
        except NoReply as error:
            if not attempt.write:
                return CallFailed(call.id, call.attempt, _message(attempt, error), True)
            later = isinstance(error, StillRunning) and not tool_of(flow, call).settles_within
            return CallUnknown(
                call.id, call.attempt, _message(attempt, error), may_land_later=later
            )
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # Validators and serialisers are users' code too.
            value = Crash.of(error)
        _note_raised(value.kind, value.place)
        extra = {"event": "tool_raised"}
        log.error("%s raised\n%s", call.tool, attempt.redactor.text(value.trace), extra=extra)
        detail = _message(attempt, value.summary, 200)
        if attempt.write:
            return CallUnknown(call.id, call.attempt, detail, may_land_later=value.gave_up_waiting)
        return CallFailed(call.id, call.attempt, detail, not value.is_bug)

    async def _cleaned(self, call: Call, attempt: Attempt, outcome: CallOutcome) -> CallOutcome:
        clean = self._project.tools[call.tool].clean if call.role == "tool" else None
        if clean is None or not isinstance(outcome, CallSucceeded) or outcome.result is None:
            return outcome
        result = as_json(outcome.result)
        try:
            if callable(clean):
                text = await python.run_cleaner(partial(clean, result), attempt.timeout)
            else:
                text = render(clean, {"result": result, "arguments": call.effective})
            return replace(outcome, cleaned=as_text(as_json(text))[:MAX_PAYLOAD_BYTES])
        except Exception:  # The call has succeeded, and the raw result will do.
            log.exception("the cleaner of %s raised", call.tool, extra={"event": "cleaner_raised"})
            return outcome

    async def _run(self, flow: Flow, task: TaskState, attempt: Attempt) -> object:
        if attempt.role == "rule":
            workflow = self._project.versions[flow.name, flow.version].workflow
            assert workflow
            return await python.run_rule(workflow, attempt.tool, task.values, attempt.timeout)
        tool = self._project.tools[attempt.tool]
        action = tool.action(attempt.role)
        assert action
        if action.http:
            return await http.send(self._http_client, action.http, attempt)
        if action.mcp:
            mcp = await asyncio.to_thread(import_module, "handrail.executor.mcp")
            return await mcp.call(self._pool, self._project.path.parent, action.mcp, attempt)
        assert action.python
        offered = python.input_of(tool, action.python, attempt)
        if tool.isolated:
            found = await isolation.run(self._pool, self._project, offered, attempt)
        else:
            found = await python.run_tool(action.python, offered, attempt)
        is_finding = attempt.role == "reconcile" and not isinstance(found, Crash | Unrecordable)
        return python.ReconcileResult(found) if is_finding else found

    def _attempt(self, flow: Flow, task: TaskState, call: Call) -> Attempt:
        subject = task.calls[call.of] if call.of else call
        extras: dict[str, Json] = {"arguments": call.arguments} if call.of else {}
        if call.role == "undo":
            extras["result"] = subject.value
        write = is_write(flow, call)
        return Attempt(
            tool=call.tool,
            role=call.role,
            arguments=call.effective,
            extras=extras,
            unresolved=subject.arguments,
            is_binding=write and (call.resolved is not None or bool(call.votes)),
            ctx=self._context(task, call, subject if call.role != "undo" else call),
            write=write,
            timeout=tool_of(flow, call).timeout,
            redactor=self._redactor(task.accepted.tenant),
            require_on_time=partial(
                self._require_by, call.started.send_by if write and call.started else None
            ),
        )

    def _require_by(self, deadline: Instant | None) -> None:
        if deadline is not None and self._now() > deadline:
            raise TooLate

    def _context(self, task: TaskState, call: Call, keyed: Call) -> Context:
        accepted = task.accepted
        tenant = self._project.tenants[accepted.tenant]
        return Context(
            tenant=accepted.tenant,
            task_id=accepted.task_id,
            idempotency_key=task.key(keyed),
            attempt=call.attempt,
            requester=accepted.requester,
            context={fact.source: as_json(fact.data) for fact in accepted.context},
            now=lambda: to_datetime(self._now()),
            settings=dict(tenant.settings),
            secrets=dict(tenant.secrets),
            traceparent=spans.traceparent(),
        )

    @cached_property
    def _configured_secrets(self) -> set[str]:
        return secrets.configured(self._project.tools.values()) | secrets.of_environment(os.environ)

    def _redactor(self, tenant: str) -> Redactor:
        if tenant not in self._redactors:
            own = self._project.tenants[tenant].secrets.values()
            self._redactors[tenant] = Redactor([*self._configured_secrets, *own])
        return self._redactors[tenant]


def _require_nothing_redacted(task: TaskState, call: Call) -> None:
    """A write must not take the mark that replaced a secret in an earlier result for a value."""
    if secrets.HIDDEN in as_text(call.effective):
        for earlier in task.calls.values():
            if secrets.HIDDEN in as_text(earlier.value):
                raise ToolError(
                    f"its arguments hold {secrets.HIDDEN}, which replaced a secret in the result "
                    f"of {earlier.tool}; if that value is no secret, move it to `settings`"
                )


def _success(call: Call, attempt: Attempt, value: object) -> CallOutcome:
    answer = value.value if isinstance(value, python.ReconcileResult | python.RuleResult) else value
    hide = attempt.redactor.json
    try:
        if isinstance(answer, Unrecordable):
            raise ValueError(answer.why)
        route = answer.compile() if isinstance(answer, Next) else None
        if route:
            step, updates, why = hide([route.step, route.updates, route.why])
            route = replace(route, step=step, updates=updates, why=why)
        result = None if route else hide(as_json(answer))
        if isinstance(value, python.ReconcileResult):
            result = _finding(result, is_route=route is not None)
        if len(encode([result, route])) > MAX_PAYLOAD_BYTES:
            raise ValueError(f"it is over {MAX_PAYLOAD_BYTES} bytes")
    except ValueError as error:
        why = _message(attempt, error)
        if not attempt.write:
            return CallFailed(call.id, call.attempt, f"its result cannot be recorded: {why}")
        require_all_ran(answer)
        extra = {"event": "result_lost"}
        log.warning("the result of %s cannot be recorded: %s", call.tool, why, extra=extra)
        # It happened all the same, and must not look like a failure.
        return CallSucceeded(call.id, call.attempt, result_lost=why)
    read = value.read if isinstance(value, python.RuleResult) else None
    return CallSucceeded(call.id, call.attempt, result, route, read=read)


def _finding(returned: Json, *, is_route: bool) -> Json:
    """Put what a `reconcile` function returned into the form of an endpoint's reply."""
    if isinstance(returned, dict) and "happened" in returned:
        return returned
    if not is_route and (returned is None or returned is False):
        return {"happened": False, "result": returned}
    # An empty value may be the write's result, or may mean that nothing was found.
    return {"happened": True if is_route or returned else None, "result": returned}


def _note_raised(kind: str, place: str | None) -> None:
    if span := spans.current():
        span.fail(kind, f"it raised {kind} in {place or 'a library'}")


def _message(attempt: Attempt, error: object, limit: int = 500) -> str:
    return shorten(attempt.redactor.text(str(error)), limit).encode(errors="replace").decode()
