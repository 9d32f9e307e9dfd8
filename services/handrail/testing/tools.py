"""Tools that are stubbed, unless a test names them as real. Only the sending is replaced."""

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
from handrail.testing.project import missing_from
from handrail.testing.result import name_of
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

_RAISED: dict[str, type[Exception]] = {
    "fails": ToolError,
    "unavailable": TryAgain,
    "no_reply": NoReply,
    "still_running": StillRunning,
}


class StubRegistry:
    """What stands in for each tool, and how often each stub has been used."""

    def __init__(
        self, project: Project, tenant: Tenant, stubs: Mapping[str, object], real: Collection[str]
    ) -> None:
        """Raises ValueError."""
        if isinstance(real, str):
            raise ValueError(f"real: must be a list, such as [{real!r}]")
        actions = {
            name_of(tool.name, role): (tool, action)
            for tool in project.tools.values()
            for role, action in tool.actions.items()
        }
        for place, names in (("tools", stubs), ("real", real)):
            for name in (name for name in names if name not in actions):
                raise ValueError(f"{place}: there is no tool {name!r}; {suggest(name, actions)}")
        if both := stubs.keys() & set(real):
            raise ValueError(f"real: {min(both)} also has a stub in `tools`")
        self._real = {n for n, (tool, _) in actions.items() if {n, tool.name} & {*real}} - {*stubs}
        for name in sorted(self._real):
            tool, action = actions[name]
            kinds_and_keys = (value.split(".", 1) for value in tool.tenant_values)
            values = [getattr(tenant, kind).get(key) for kind, key in kinds_and_keys]
            if lack := missing_from(action.http, action.mcp, values):
                raise ValueError(f"real: {name} needs {lack}, which is not set")
        self._stubs = {name: _stubs(name, given) for name, given in stubs.items()}
        self._used: Counter[tuple[str, int]] = Counter()

    def take(self, call: Call) -> Stub | None:
        """None for what really runs. Raises ScriptError."""
        name = name_of(call.tool, call.role)
        if call.role == "rule" or name in self._real:
            return None
        for number, stub in enumerate(self._stubs.get(name, ())):
            if includes(call.arguments, stub.when) and self._used[name, number] != stub.times:
                self._used[name, number] += 1
                return stub
        if name in self._stubs:
            raise ScriptError(
                f"{name} was called with {as_text(call.arguments)}; no stub is left for that"
            )
        raise ScriptError(f"{name} was called; give it a stub in `tools`, or list it in `real`")

    def unused(self) -> Iterator[str]:
        for name, stubs in self._stubs.items():
            if left := sum(s.times - self._used[name, n] for n, s in enumerate(stubs) if s.times):
                yield f"{name} was to be called {left} more time{'s' * (left > 1)}"


class StubbedExecutor(ToolExecutor):
    def __init__(
        self,
        project: Project,
        http_client: HttpClient,
        now: Callable[[], Instant],
        pool: ResourcePool,
        stubs: StubRegistry,
    ) -> None:
        # In the test's own process, where patches and breakpoints work.
        near = {n: replace(t, isolated=False) for n, t in project.tools.items() if t.isolated}
        super().__init__(replace(project, tools={**project.tools, **near}), http_client, now, pool)
        self._stubs = stubs
        self._stub: Stub | None = None
        self._slip: Exception | None = None

    async def invoke(self, flow: Flow, task: TaskState, call: Call) -> CallOutcome:
        self._stub = self._stubs.take(call)
        outcome = await super().invoke(flow, task, call)
        if self._slip:
            raise self._slip
        return outcome

    async def _run(self, flow: Flow, task: TaskState, attempt: Attempt) -> object:
        if self._stub is None:
            return await super()._run(flow, task, attempt)
        outcome = self._stub.outcome
        if callable(outcome):
            outcome = await self._computed(outcome, attempt)
        if isinstance(outcome, Trouble):
            raise _RAISED[outcome.kind](outcome.message)
        if isinstance(outcome, Exception):
            raise outcome
        action = self._project.tools[attempt.tool].action(attempt.role)
        if action and action.http and action.http.succeeds_if:
            reply = HttpResponse(200, {}, encode(as_json(outcome)))
            require_success(action.http.succeeds_if, reply)
        return ReconcileResult(outcome) if attempt.role == "reconcile" else outcome

    async def _computed(self, function: Callable[..., object], attempt: Attempt) -> object:
        """What a stub raises by mistake fails the test, and does not pass for the tool's doing."""
        offered = copy.deepcopy(attempt.arguments | attempt.extras)
        try:
            takes = inspect.signature(function).parameters
            if not any(each.kind is each.VAR_KEYWORD for each in takes.values()):
                offered = {name: value for name, value in offered.items() if name in takes}
            result = function(**offered | ({"ctx": attempt.ctx} if "ctx" in takes else {}))
            return await result if inspect.isawaitable(result) else result
        except (ToolError, TryAgain):
            raise
        except Exception as error:
            self._slip = error
            return None


def _stubs(name: str, given: object) -> Sequence[Stub]:
    stubs: Sequence[Any] = given.each if isinstance(given, Stubs) else (Stub(given),)
    for outcome in (stub.outcome for stub in stubs):
        if isinstance(outcome, type):
            raise ValueError(f"tools.{name}: give an instance of {outcome.__name__}, not the class")
        if any(outcome is word for word in (fails, unavailable, no_reply)):
            raise ValueError(f"tools.{name}: write {outcome.__name__}(), with its brackets")
        if isinstance(outcome, Says | Stubs):
            raise ValueError(f"tools.{name}: give the result itself")
        if isinstance(outcome, list) and any(isinstance(item, Trouble) for item in outcome):
            raise ValueError(f"tools.{name}: a list is one result; for several, use in_turn(...)")
    return stubs
