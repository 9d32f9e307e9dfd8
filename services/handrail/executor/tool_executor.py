"""Performs one attempt of a call, and records whether it succeeded, failed or is unknown.

A write is reported as failed only if it certainly had no effect, because a failure invites a retry.
"""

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
    require_finished,
    user_code_location,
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

log = logging.getLogger(__name__)

_MAX_RETRY_AFTER_SECONDS = 30 * 86_400


class ToolExecutor:
    """Calls the tools of one project.

    A reload makes a new executor. Connections and processes outlive the old one, in `http_client`
    and `pool`.
    """

    def __init__(
        self,
        project: Project,
        http_client: HttpClient,
        now: Callable[[], Instant],
        pool: ResourcePool | None = None,
    ) -> None:
        self._project = project
        self._http_client = http_client
        self._now = now
        self._pool = pool or ResourcePool()
        self._redactors: dict[str, Redactor] = {}

    async def invoke(self, flow: Flow, task: TaskState, call: Call) -> CallOutcome:
        """Makes one attempt, and returns its outcome. An error of the tool is never raised."""
        attempt = self._make_attempt(flow, task, call)
        if attempt.write and not call.wrote:
            reason = "it was begun as a read and interrupted, and a deploy has made it a write"
            return CallUnknown(call.id, call.attempt, reason, charged=False, may_land_later=True)
        try:
            attempt.require_on_time()
            if attempt.write and call.role == "tool":
                _require_nothing_redacted(task, call)
            value = await self._run(flow, task, attempt)
            if not isinstance(value, Crash):
                return await self._add_cleaned(call, attempt, _success(call, attempt, value))
        except TooLate:
            reason = "its deadline passed before it could be sent"
            return CallFailed(call.id, call.attempt, reason, retryable=True, charged=False)
        except ToolError as error:
            if location := user_code_location(error):
                _fail_span("ToolError", location)
            return CallFailed(call.id, call.attempt, _message(attempt, error))
        except (TryAgain, NotSent) as error:
            seconds = error.after if isinstance(error, TryAgain) else 0
            delay = round(min(max(0, seconds), _MAX_RETRY_AFTER_SECONDS) * 1000)
            reason = _message(attempt, error)
            return CallFailed(call.id, call.attempt, reason, retryable=True, retry_after=delay)
        except NoReply as error:
            if not attempt.write:
                return CallFailed(call.id, call.attempt, _message(attempt, error), retryable=True)
            may_land = isinstance(error, StillRunning) and not tool_of(flow, call).settles_within
            return CallUnknown(
                call.id, call.attempt, _message(attempt, error), may_land_later=may_land
            )
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # Validators and serialisers are users' code too.
            value = Crash.of(error)
        _fail_span(value.kind, value.location)
        extra = {"event": "tool_raised"}
        log.error("%s raised\n%s", call.tool, attempt.redactor.text(value.trace), extra=extra)
        detail = _message(attempt, value.summary, 200)
        if attempt.write:
            return CallUnknown(call.id, call.attempt, detail, may_land_later=value.timed_out)
        return CallFailed(call.id, call.attempt, detail, retryable=not value.is_bug)

    async def _add_cleaned(self, call: Call, attempt: Attempt, outcome: CallOutcome) -> CallOutcome:
        """Adds the text that the tool's `clean` makes of a result, for the model to read."""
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
        """Runs the rule, endpoint, MCP tool or function, and returns its raw result or a Crash."""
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
            # The first import takes a second, and must not block the event loop.
            mcp = await asyncio.to_thread(import_module, "handrail.executor.mcp")
            return await mcp.call(self._pool, self._project.path.parent, action.mcp, attempt)
        assert action.python
        arguments = python.input_for(tool, action.python, attempt)
        if tool.isolated:
            result = await isolation.run(self._pool, self._project, arguments, attempt)
        else:
            result = await python.run_tool(action.python, arguments, attempt)
        is_reconcile_result = attempt.role == "reconcile" and not isinstance(
            result, Crash | Unrecordable
        )
        return python.ReconcileResult(result) if is_reconcile_result else result

    def _make_attempt(self, flow: Flow, task: TaskState, call: Call) -> Attempt:
        # For a companion, the subject is the call that it guards, undoes or reconciles.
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
            ctx=self._make_context(task, call, subject if call.role != "undo" else call),
            write=write,
            timeout=tool_of(flow, call).timeout,
            redactor=self._redactor(task.accepted.tenant),
            require_on_time=partial(
                self._require_before, call.started.send_by if write and call.started else None
            ),
        )

    def _require_before(self, deadline: Instant | None) -> None:
        if deadline is not None and self._now() > deadline:
            raise TooLate

    def _make_context(self, task: TaskState, call: Call, keyed: Call) -> Context:
        """Returns the `ctx` that the tool gets. Its idempotency key is that of `keyed`."""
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
        return secrets.in_tools(self._project.tools.values()) | secrets.in_environment(os.environ)

    def _redactor(self, tenant: str) -> Redactor:
        if tenant not in self._redactors:
            tenant_secrets = self._project.tenants[tenant].secrets.values()
            self._redactors[tenant] = Redactor([*self._configured_secrets, *tenant_secrets])
        return self._redactors[tenant]


def _require_nothing_redacted(task: TaskState, call: Call) -> None:
    """Raises ToolError if a write's arguments hold `[secret]` copied from an earlier result."""
    if secrets.REDACTED in as_text(call.effective):
        for earlier in task.calls.values():
            if secrets.REDACTED in as_text(earlier.value):
                raise ToolError(
                    f"its arguments hold {secrets.REDACTED}, which replaced a secret in the result "
                    f"of {earlier.tool}; if that value is not a secret, move it to `settings`"
                )


def _success(call: Call, attempt: Attempt, value: object) -> CallOutcome:
    """Returns the outcome of a call that returned `value`, with secrets redacted."""
    answer = value.value if isinstance(value, python.ReconcileResult | python.RuleResult) else value
    redact = attempt.redactor.json
    try:
        if isinstance(answer, Unrecordable):
            raise ValueError(answer.reason)
        route = answer.compile() if isinstance(answer, Next) else None
        if route:
            step, updates, why = redact([route.step, route.updates, route.why])
            route = replace(route, step=step, updates=updates, why=why)
        result = None if route else redact(as_json(answer))
        if isinstance(value, python.ReconcileResult):
            result = _reconcile_reply(result, is_route=route is not None)
        if len(encode([result, route])) > MAX_PAYLOAD_BYTES:
            raise ValueError(f"it is over {MAX_PAYLOAD_BYTES} bytes")
    except ValueError as error:
        reason = _message(attempt, error)
        if not attempt.write:
            return CallFailed(call.id, call.attempt, f"its result cannot be recorded: {reason}")
        require_finished(answer)
        extra = {"event": "result_lost"}
        log.warning("the result of %s cannot be recorded: %s", call.tool, reason, extra=extra)
        # The write took place, so losing its result must not make it look like a failure.
        return CallSucceeded(call.id, call.attempt, result_lost=reason)
    read = value.read if isinstance(value, python.RuleResult) else None
    return CallSucceeded(call.id, call.attempt, result, route, read=read)


def _reconcile_reply(returned: Json, *, is_route: bool) -> Json:
    """Converts what a `reconcile` function returned to the form of an endpoint's reply."""
    if isinstance(returned, dict) and "happened" in returned:
        return returned
    if not is_route and (returned is None or returned is False):
        return {"happened": False, "result": returned}
    # An empty value may be the write's result, or may mean that nothing was found.
    return {"happened": True if is_route or returned else None, "result": returned}


def _fail_span(kind: str, location: str | None) -> None:
    if span := spans.current():
        span.fail(kind, f"it raised {kind} in {location or 'a library'}")


def _message(attempt: Attempt, error: object, limit: int = 500) -> str:
    """Returns an error's text as it may be stored: redacted, shortened and valid UTF-8."""
    return shorten(attempt.redactor.text(str(error)), limit).encode(errors="replace").decode()
