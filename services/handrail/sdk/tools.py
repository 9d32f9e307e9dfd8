"""Defines tools: functions and endpoints, with what Handrail must know to call them safely.

`handrail.core.model.option_rules` says how to add an option.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal, ParamSpec, Protocol, TypeAlias, overload

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainValidator,
    PositiveInt,
)

from handrail.core.model import flow
from handrail.core.model.option_rules import HARMLESS, UNORDERED, OptionRule, rules_of
from handrail.sdk.approvals import Approval, is_as_strict
from handrail.sdk.endpoints import Http, Mcp
from handrail.sdk.fields import Duration, Name, definition, matching, millis
from handrail.sdk.functions import Function, is_generator
from handrail.sdk.placeholders import is_tenant_value
from handrail.sdk.routing import End, Next, as_json
from handrail.util.errors import misspelt
from handrail.util.jinja import is_template, require_template
from handrail.util.json import JsonObject
from handrail.util.json_schema import closed, require_schema

P = ParamSpec("P")
AnyFunction: TypeAlias = Callable[..., Any]
TrustedPath = Annotated[
    str,
    matching(
        r"tenant|requester|task_id|context(\.[^.]+)+",
        "tenant, requester, task_id or context.<source>.<field>",
    ),
]
TenantValue = Annotated[str, Field(pattern=r"^(settings|secrets)\.[\w-]+$")]


@definition
class Cache:
    """Says for how long the result of a read may be reused."""

    fresh: Duration
    """Up to this age, the cached result is served."""
    stale: Duration | None = None
    """Up to this age, the cached result is served and then refreshed in the background."""
    if_error: Duration | None = None
    """Up to this age, the cached result is served if the tool fails."""


@definition
class Breaker:
    """Configures the circuit breaker that holds back calls to a failing tool or model."""

    above: Annotated[float, Field(ge=0, le=1)] = 0.3
    """The breaker opens when more than this share of recent calls failed. 1 turns it off."""
    last: Annotated[int, Field(ge=1, le=1000)] = 10
    """The number of recent calls that the breaker looks at."""
    pause: Duration = "5s"
    """How long an open breaker waits before it lets one call through as a probe.

    Each failed probe doubles the wait, up to six times this value.
    """


@definition
class Action:
    """Says what a tool or a companion runs: an HTTP endpoint, a function or an MCP tool."""

    http: Annotated[Http | None, OptionRule(affects_safety="in_writes")] = None
    function: Annotated[AnyFunction | None, UNORDERED] = None
    mcp: Annotated[Mcp | None, UNORDERED] = None

    def __post_init__(self) -> None:
        if [self.http, self.function, self.mcp].count(None) != 2:
            raise ValueError("needs `http` to say what to call (in Python, or a function)")

    @cached_property
    def python(self) -> Function | None:
        """Returns the function with its parsed signature, or None for an endpoint."""
        return Function(self.function) if self.function else None

    @property
    def url(self) -> str | None:
        return self.http.url if self.http else self.mcp.server.url if self.mcp else None

    @property
    def placeholders(self) -> dict[str, set[str]]:
        """Returns the placeholder names in each part of the endpoint, such as its `url`."""
        endpoint = self.http or self.mcp
        return endpoint.placeholders if endpoint else {}


def _as_action(value: object) -> object:
    if isinstance(value, Http):
        return Action(http=value)
    if isinstance(value, Mcp):
        return Action(mcp=value)
    if isinstance(value, Tool):
        return Action(value.http, value.function, value.mcp)
    return Action(function=value) if callable(value) else value


def _require_cleaner(value: object) -> object:
    if isinstance(value, str) and is_template(value):
        return require_template(value, ("result", "arguments"))
    if not callable(value):
        raise ValueError("must be a Jinja2 template such as '{{ result.status }}', or a function")
    return value


Cleaner = Annotated[str | Callable[[Any], str], PlainValidator(_require_cleaner)]

if TYPE_CHECKING:  # Users may pass any of these. `Tool.action` returns the validated `Action`.
    Companion: TypeAlias = Action | Http | Mcp | AnyFunction
else:
    Companion = Annotated[Action, BeforeValidator(_as_action)]


@dataclass(frozen=True)
class Use:
    """Pairs a tool with the fallback that a workflow takes if the call is known to have failed."""

    tool: "Tool | str"
    fallback: "Next | End | Use | Tool | str"


@definition
class Tool(Action):
    """Defines a tool. Its fields are the settings in YAML, and the keywords of `@tool`."""

    name: Name = ""
    description: str = ""
    parameters: Annotated[JsonObject, AfterValidator(as_json), AfterValidator(require_schema)] = (
        field(default_factory=lambda: {"type": "object", "properties": {}})
    )
    level: flow.Level = "write"
    idempotent: bool = False
    """The tool and its undo both honour the idempotency key, so a call is safe to repeat."""
    repeatable: bool = False
    """An agent may make an identical write more than once in a task without asking anyone."""
    notice: bool = False
    """The write only informs someone, so it never waits for the approvers of another step."""
    timeout: Duration = "10s"
    settles_within: Duration | None = None
    """The tool's server promises to finish or drop an HTTP request this soon after it is sent."""
    retries: NonNegativeInt = 3
    approval: Annotated[Approval | None, OptionRule(is_safe_change=is_as_strict)] = None
    modifiable: Sequence[str] | None = None
    """The arguments that a person may change in an agent's call. By default all."""
    undo: Annotated[Companion | None, UNORDERED] = None
    """Reverses the write on an abort, a failure or a rewind."""
    guard: Annotated[Companion | None, UNORDERED] = None
    """Runs before the call, and says whether the call may go ahead."""
    reconcile: Annotated[Companion | None, UNORDERED] = None
    """Finds out whether a write of unknown outcome took place."""
    final: bool = False
    """Once this tool has run, no earlier write is undone."""
    on_unknown: Literal["ask", "continue"] = "ask"
    """With `continue`, a task goes on without settling an unknown outcome."""
    cache: Annotated[Cache | None, HARMLESS] = None
    group: Name | None = None
    """The tool's group. An agent that has many tools is offered only one group at a time."""
    clean: Annotated[Cleaner | None, UNORDERED] = None
    """Turns a result into what a model is shown: a function, or a Jinja2 template of `result`."""
    max_chars: PositiveInt = 2000
    """The number of characters of a result that a model is shown."""
    max_items: PositiveInt = 5
    """The number of items of a list in a result that a model is shown."""
    deadline: Duration | None = None
    """No retry starts later than this after the first attempt."""
    breaker: Annotated[Breaker, HARMLESS] = field(default_factory=Breaker)
    cost: NonNegativeFloat = 0
    needs_requester: bool = False
    pin: Mapping[str, TrustedPath] = field(default_factory=dict)
    """Arguments that are filled from the task's trusted data, and hidden from the model."""
    allow: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Wildcard patterns by argument name. The argument must match one of its patterns."""
    blocked_words: Sequence[Annotated[str, Field(min_length=1)]] = ()
    sensitive: Sequence[str] = ()
    """Fields of arguments and results that are masked for people."""
    isolated: Annotated[bool, UNORDERED] = False
    """The tool's functions run in a separate process, which is killed at the timeout."""
    needs: Annotated[Sequence[TenantValue], UNORDERED] = ()
    """The tenant's values that the functions read, such as `secrets.shop_key`. Checked at load."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for setting in ("approval", "undo", "reconcile", "final", "settles_within"):
            if self.level == "read" and getattr(self, setting):
                raise ValueError(f"{setting} is for writes, and this tool's level is read")
        if self.notice and (self.level != "write" or self.final):
            raise ValueError("notice is for tools of level write that are not final")
        if self.cache and self.level != "read":
            raise ValueError("only a tool of level read can be cached")
        if self.final and self.undo:
            raise ValueError("a final tool cannot have an undo")
        if self.on_unknown == "continue" and (self.level == "critical" or self.final):
            raise ValueError("on_unknown: continue is not for critical or final tools")
        if self.http and self.http.not_found and self.level != "read":
            raise ValueError("not_found is for reads: a write that finds nothing has failed")
        if self.parameters.get("type", "object") != "object":
            raise ValueError("parameters must describe an object")
        if self.isolated and not any(action.function for action in self.actions.values()):
            raise ValueError("isolated is for Python functions")
        if self.settles_within and not self.http:
            raise ValueError("settles_within is for HTTP tools; a function can be isolated")
        self._check_generators()
        self._check_names()

    def _check_generators(self) -> None:
        for role, action in self.actions.items():
            # A read may yield the items of its result.
            may_yield = role == "tool" and self.level == "read"
            is_allowed = may_yield and inspect.isgeneratorfunction(action.function)
            if action.function and is_generator(action.function) and not is_allowed:
                raise ValueError(
                    f"{action.function.__name__} is a generator, so calling it would not run it; "
                    "use return in place of yield"
                )

    def _check_names(self) -> None:
        """Raises ValueError if an option or a companion names an argument that does not exist.

        Otherwise a typo in an undo would show only when a payment needs undoing.
        """
        arguments = set(self.parameters.get("properties", ()))
        # `sensitive` may name fields of the result too, so only a likely typo is an error.
        exposed = arguments - set(self.sensitive)
        if typo := misspelt(set(self.sensitive) - arguments, exposed):
            raise ValueError(f"sensitive: {typo}")
        if typo := misspelt(self.parameters.get("required", ()), arguments):
            raise ValueError(f"parameters.required: {typo}")
        needed_by = {
            name: set(getattr(self, name) or ()) for name in ("modifiable", "pin", "allow")
        }
        for role, action in self.actions.items():
            extras = {"tool": set(), "undo": {"arguments", "result"}}.get(role, {"arguments"})
            for part, used in action.placeholders.items():
                named = {name.partition(".")[0] for name in used if not is_tenant_value(name)}
                needed_by[f"the {part} of the {role}"] = named - extras
            if action.python and role != "tool":
                needed_by[role] = set(action.python.required) - extras
        for place, names in needed_by.items():
            if unknown := names - arguments:
                raise ValueError(f"{place} needs {min(unknown)!r}, which is not an argument")

    def action(self, role: str) -> Action | None:
        """Returns what runs in a role (`tool`, `undo`, `guard` or `reconcile`), if anything."""
        action: Action | None = self if role == "tool" else getattr(self, role)
        return action

    @cached_property
    def actions(self) -> dict[str, Action]:
        roles = ("tool", "undo", "guard", "reconcile")
        return {role: action for role in roles if (action := self.action(role))}

    @cached_property
    def tenant_values(self) -> set[str]:
        """Returns the settings and secrets that a tenant must have to use this tool."""
        parts = (used for action in self.actions.values() for used in action.placeholders.values())
        return set(filter(is_tenant_value, set(self.needs).union(*parts)))

    def otherwise(self, fallback: "Next | End | Use | Tool | str") -> Use:
        """Returns this tool with a fallback, which is taken if the call is known to have failed."""
        return Use(self, fallback)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the function directly, as in a unit test."""
        if self.function is None:
            raise TypeError(f"{self.name} is not a Python function")
        return self.function(*args, **kwargs)

    @property
    def _takes_only_listed_arguments(self) -> bool:
        """Returns True if an argument that the schema does not list would do harm.

        A model could get round a pinned `user_id` by adding a `userId` that the tool's server also
        accepts. And an endpoint with a custom body or query would drop the extra argument, although
        an approver had seen it.
        """
        http = self.http
        has_custom_query = http and http.query is not None and http.method in ("GET", "DELETE")
        has_custom_body = (http and http.body is not None) or (
            self.mcp and self.mcp.arguments is not None
        )
        return bool(self.pin or self.allow or has_custom_query or has_custom_body)

    @property
    def _undo_takes_result(self) -> bool:
        """Returns True if the undo is given the result of the write."""
        if (undo := self.action("undo")) is None:
            return False
        if undo.python:
            return "result" in undo.python.names
        used = {name.partition(".")[0] for part in undo.placeholders.values() for name in part}
        http = undo.http
        in_default_body = http and http.body is None and http.method not in ("GET", "DELETE")
        return bool("result" in used or in_default_body)

    def compile(self) -> flow.Tool:
        """Returns the `flow.Tool` to store. It gets each option that it also has a field for."""
        options = {name: self.stored_value(name) for name in _STORED_OPTIONS}
        if self._takes_only_listed_arguments:
            options["parameters"] = closed(self.parameters)
        return flow.Tool(
            **options,
            has_undo=self.undo is not None,
            has_guard=self.guard is not None,
            has_reconcile=self.reconcile is not None,
            undo_takes_result=self._undo_takes_result,
            steers=self.steers,
            untyped=self.untyped,
        )

    def stored_value(self, option: str) -> Any:
        """Returns an option's value in the form that `flow.Tool` holds, such as 5000 for "5s"."""
        value = getattr(self, option)
        if value is None or option == "parameters":  # A schema's lists must stay lists.
            return value
        if option in _DURATION_OPTIONS:
            return millis(value)
        return value.compile() if isinstance(value, Approval) else _with_tuples(value)

    @property
    def returns(self) -> object:
        """Returns the function's return type with aliases resolved, or `Any` if there is none."""
        hint = self.python.hints.get("return", Any) if self.python else Any
        return getattr(hint, "__value__", hint)

    @property
    def untyped(self) -> bool:
        """Returns True if the tool is a function that does not declare what it returns."""
        return bool(self.python) and self.returns in (Any, object)

    @property
    def steers(self) -> bool:
        """Returns True if the tool declares that it can set state or choose the next step."""
        return bool(self.http and self.http.envelope) or "Next" in str(self.returns)


_OPTIONS = {option.name: option.type for option in fields(Tool)}
_STORED_OPTIONS = [name for name in _OPTIONS if name in flow.TOOL_RULES]
_DURATION_OPTIONS = {name for name, hint in _OPTIONS.items() if hint in (Duration, Duration | None)}
# The `OptionRule`s in the annotations of `Tool`. Every other option has its rule on `flow.Tool`.
DECLARED_RULES = rules_of(Tool, required=_OPTIONS.keys() - _STORED_OPTIONS)


def _with_tuples(value: object) -> object:
    """Returns a copy in which each mapping is a dict, and each sequence is a tuple."""
    if isinstance(value, Mapping):
        return {key: _with_tuples(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return tuple(value)
    return value


class _ToolDecorator(Protocol[P]):
    """Describes `tool` to type checkers. `P` stands for the parameters of `Tool`."""

    @overload
    def __call__(self, function: AnyFunction, /, *args: P.args, **options: P.kwargs) -> Tool: ...
    @overload
    def __call__(self, *args: P.args, **options: P.kwargs) -> Callable[[AnyFunction], Tool]: ...


def _with_keywords_of(_: Callable[P, Tool]) -> Callable[[AnyFunction], _ToolDecorator[P]]:
    """Lets type checkers check a function's keywords against a constructor's parameters."""
    return lambda function: function


@_with_keywords_of(Tool)
def tool(
    function: AnyFunction | None = None, /, **options: Any
) -> Tool | Callable[[AnyFunction], Tool]:
    """Makes a tool of a typed function, whose signature and docstring give the tool's schema.

    The options are the fields of `Tool`, except `function`, `parameters`, `http` and `mcp`.
    """

    def make(function: AnyFunction) -> Tool:
        python = Function(function)
        settings: dict[str, Any] = {"name": function.__name__, "description": python.description}
        settings.update(options)
        return Tool(function=function, parameters=python.schema(), **settings)

    return make(function) if function else make
