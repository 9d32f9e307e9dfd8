"""Replaces tools with stubs, unless a test lists them in `real`.

Only the call itself is replaced. The executor handles a stub's outcome as it would the tool's own.
"""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from handrail.config import Project, Tenant
from handrail.core.model.events import CallOutcome
from handrail.core.model.flow import Flow
from handrail.core.model.state import Call, TaskState
from handrail.executor import ResourcePool, ToolExecutor
from handrail.executor.attempt import Attempt
from handrail.executor.http import require_success
from handrail.executor.python import ReconcileResult
from handrail.http_client import HttpClient, HttpResponse, NoReply, StillRunning
from handrail.sdk import ToolError, TryAgain
from handrail.sdk.routing import as_json
from handrail.testing.project import unset_variable
from handrail.testing.result import call_name
from handrail.testing.script import (
    Says,
    ScriptError,
    Stub,
    Stubs,
    Trouble,
    fails,
    includes,
    no_reply,
    unavailable,
)
from handrail.util.errors import suggest
from handrail.util.json import as_text, encode
from handrail.util.time import Instant

_EXCEPTIONS: dict[str, type[Exception]] = {
    "fails": ToolError,
    "unavailable": TryAgain,
    "no_reply": NoReply,
    "still_running": StillRunning,
}


class StubRegistry:
    """Holds each tool's stubs, and counts how often each stub has been used."""

    def __init__(
        self, project: Project, tenant: Tenant, stubs: Mapping[str, object], real: Collection[str]
    ) -> None:
        """Checks a test's `tools` and `real` options.

        Raises ValueError for an unknown name or a bad stub, and if a tool listed in `real` needs an
        environment variable that is not set.
        """
        if isinstance(real, str):
            raise ValueError(f"real: must be a list, such as [{real!r}]")
        actions = {
            call_name(tool.name, role): (tool, action)
            for tool in project.tools.values()
            for role, action in tool.actions.items()
        }
        for option, names in (("tools", stubs), ("real", real)):
            for name in (name for name in names if name not in actions):
                raise ValueError(f"{option}: there is no tool {name!r}; {suggest(name, actions)}")
        if both := stubs.keys() & set(real):
            raise ValueError(f"real: {min(both)} also has a stub in `tools`")
        # The companions of a tool listed in `real` also really run, unless they have stubs.
        self._real = {
            name
            for name, (tool, _) in actions.items()
            if (name in real or tool.name in real) and name not in stubs
        }
        for name in sorted(self._real):
            tool, action = actions[name]
            kinds_and_keys = (value.split(".", 1) for value in tool.tenant_values)
            values = [getattr(tenant, kind).get(key) for kind, key in kinds_and_keys]
            if variable := unset_variable(action.http, action.mcp, values):
                raise ValueError(f"real: {name} needs {variable}, which is not set")
        self._stubs = {name: _as_stubs(name, given) for name, given in stubs.items()}
        self._used: Counter[tuple[str, int]] = Counter()

    def take(self, call: Call) -> Stub | None:
        """Returns the stub for a call and counts its use, or returns None if the call really runs.

        Raises ScriptError if the call has no stub and may not run.
        """
        name = call_name(call.tool, call.role)
        if call.role == "rule" or name in self._real:
            return None
        for index, stub in enumerate(self._stubs.get(name, ())):
            if includes(call.arguments, stub.when) and self._used[name, index] != stub.times:
                self._used[name, index] += 1
                return stub
        if name in self._stubs:
            raise ScriptError(
                f"{name} was called with {as_text(call.arguments)}; no stub is left for that"
            )
        raise ScriptError(f"{name} was called; give it a stub in `tools`, or list it in `real`")

    def unused(self) -> Iterator[str]:
        """Yields a line for each tool that was called less often than its stubs require."""
        for name, stubs in self._stubs.items():
            if left := sum(s.times - self._used[name, n] for n, s in enumerate(stubs) if s.times):
                yield f"{name} was to be called {left} more time{'s' * (left > 1)}"


class StubbedExecutor(ToolExecutor):
    """Runs a call's stub in place of its tool. It can run only one call at a time."""

    def __init__(
        self,
        project: Project,
        http_client: HttpClient,
        now: Callable[[], Instant],
        pool: ResourcePool,
        stubs: StubRegistry,
    ) -> None:
        # Isolated tools run in the test's own process, where patches and breakpoints work.
        in_process = {n: replace(t, isolated=False) for n, t in project.tools.items() if t.isolated}
        super().__init__(
            replace(project, tools={**project.tools, **in_process}), http_client, now, pool
        )
        self._stubs = stubs
        self._stub: Stub | None = None  # The stub of the call in progress.
        self._stub_error: Exception | None = None

    async def invoke(self, flow: Flow, task: TaskState, call: Call) -> CallOutcome:
        self._stub = self._stubs.take(call)
        outcome = await super().invoke(flow, task, call)
        if self._stub_error:
            raise self._stub_error
        return outcome

    async def _run(self, flow: Flow, task: TaskState, attempt: Attempt) -> object:
        if self._stub is None:
            return await super()._run(flow, task, attempt)
        outcome = self._stub.outcome
        if callable(outcome):
            outcome = await self._call_stub(outcome, attempt)
        if isinstance(outcome, Trouble):
            raise _EXCEPTIONS[outcome.kind](outcome.message)
        if isinstance(outcome, Exception):
            raise outcome
        action = self._project.tools[attempt.tool].action(attempt.role)
        if action and action.http and action.http.succeeds_if:
            reply = HttpResponse(200, {}, encode(as_json(outcome)))
            require_success(action.http.succeeds_if, reply)
        return ReconcileResult(outcome) if attempt.role == "reconcile" else outcome

    async def _call_stub(self, function: Callable[..., object], attempt: Attempt) -> object:
        """Calls a stub that is a function, with the arguments that it names.

        An unexpected exception, such as a failed assertion, is stored for `invoke` to raise.
        Raising it here would record it as the tool's failure, and the test might pass.
        """
        arguments = copy.deepcopy(attempt.arguments | attempt.extras)
        try:
            parameters = inspect.signature(function).parameters
            if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
                arguments = {name: value for name, value in arguments.items() if name in parameters}
            result = function(**arguments | ({"ctx": attempt.ctx} if "ctx" in parameters else {}))
            return await result if inspect.isawaitable(result) else result
        except (ToolError, TryAgain):
            raise
        except Exception as error:
            self._stub_error = error
            return None


def _as_stubs(name: str, given: object) -> Sequence[Stub]:
    """Returns one tool's entry under `tools` as stubs. Raises ValueError for common mistakes."""
    stubs: Sequence[Any] = given.each if isinstance(given, Stubs) else (Stub(given),)
    for outcome in (stub.outcome for stub in stubs):
        if isinstance(outcome, type):
            raise ValueError(f"tools.{name}: give an instance of {outcome.__name__}, not the class")
        if any(outcome is function for function in (fails, unavailable, no_reply)):
            raise ValueError(f"tools.{name}: write {outcome.__name__}(), with its brackets")
        if isinstance(outcome, Says | Stubs):
            raise ValueError(f"tools.{name}: give the result itself, not says() or another stub")
        if isinstance(outcome, list) and any(isinstance(item, Trouble) for item in outcome):
            raise ValueError(f"tools.{name}: a list is one result; for several, use in_turn(...)")
    return stubs
