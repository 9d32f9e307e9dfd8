"""Tools: functions and endpoints, and what Handrail must know to call them safely."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal, TypeAlias, TypedDict, Unpack, overload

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
from handrail.sdk.approvals import Approval
from handrail.sdk.endpoints import Http, Mcp
from handrail.sdk.fields import Duration, Name, definition, millis, shaped
from handrail.sdk.functions import Function, is_generator
from handrail.sdk.placeholders import is_tenants
from handrail.sdk.routing import End, Next, as_json
from handrail.util.errors import misspelt
from handrail.util.jinja import is_template, require_template
from handrail.util.json import JsonObject
from handrail.util.json_schema import closed, require_schema

AnyFunction: TypeAlias = Callable[..., Any]
TrustedPath = Annotated[
    str,
    shaped(
        r"tenant|requester|task_id|context(\.[^.]+)+",
        "tenant, requester, task_id or context.<source>.<field>",
    ),
]
TenantValue = Annotated[str, Field(pattern=r"^(settings|secrets)\.[\w-]+$")]


@definition
class Cache:
    fresh: Duration
    """Up to this age, serve the stored result."""
    stale: Duration | None = None
    """Up to this age, serve it and refresh it in the background."""
    if_error: Duration | None = None
    """Up to this age, serve it when the tool fails."""


@definition
class Breaker:
    above: Annotated[float, Field(ge=0, le=1)] = 0.3
    """It opens when more than this share of the last calls failed. 1 turns it off."""
    last: Annotated[int, Field(ge=1, le=1000)] = 10
    pause: Duration = "5s"
    """Before the first probe. It doubles after each that fails, up to six times this."""


@definition
class Action:
    """Something to run: an endpoint or a function."""

    http: Http | None = None
    function: AnyFunction | None = None
    mcp: Mcp | None = None

    def __post_init__(self) -> None:
        if [self.http, self.function, self.mcp].count(None) != 2:
            raise ValueError("needs `http` to say what to call (in Python, or a function)")

    @cached_property
    def python(self) -> Function | None:
        return Function(self.function) if self.function else None

    @property
    def url(self) -> str | None:
        return self.http.url if self.http else self.mcp.server.url if self.mcp else None

    @property
    def placeholders(self) -> dict[str, set[str]]:
        """Their names, by the part in which they stand."""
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


def _cleaner(value: object) -> object:
    if isinstance(value, str) and is_template(value):
        return require_template(value, ("result", "arguments"))
    if not callable(value):
        raise ValueError("must be a Jinja2 template such as '{{ result.status }}', or a function")
    return value


Companion = Annotated[Action, BeforeValidator(_as_action)]


@dataclass(frozen=True)
class Use:
    """A tool with a fallback."""

    tool: "Tool | str"
    fallback: "Next | End | Use | Tool | str"


@definition
class Tool(Action):
    name: Name = ""
    description: str = ""
    parameters: Annotated[JsonObject, AfterValidator(as_json), AfterValidator(require_schema)] = (
        field(default_factory=lambda: {"type": "object", "properties": {}})
    )
    level: flow.Level = "write"
    idempotent: bool = False
    """The service honours the idempotency key, for the undo too, so that repeating is safe."""
    repeatable: bool = False
    """An agent may make the very same write more than once in a task, with nobody asked."""
    notice: bool = False
    """It only informs someone, so it never waits for the approvers of another step."""
    timeout: Duration = "10s"
    settles_within: Duration | None = None
    """An HTTP service's promise that it finishes or drops a request this soon after it was sent."""
    retries: NonNegativeInt = 3
    approval: Approval | None = None
    modifiable: Sequence[str] | None = None
    """The arguments that a person may change in an agent's call. By default all."""
    undo: Companion | None = None
    guard: Companion | None = None
    reconcile: Companion | None = None
    final: bool = False
    """Once this has run, nothing before it is undone."""
    on_unknown: Literal["ask", "continue"] = "ask"
    cache: Cache | None = None
    group: Name | None = None
    clean: Annotated[str | Callable[[Any], str], PlainValidator(_cleaner)] | None = None
    """Turns a result into what a model is shown: a function, or a Jinja2 template of `result`."""
    max_chars: PositiveInt = 2000
    max_items: PositiveInt = 5
    deadline: Duration | None = None
    """No retry starts later than this after the first attempt."""
    breaker: Breaker = field(default_factory=Breaker)
    cost: NonNegativeFloat = 0
    needs_requester: bool = False
    pin: Mapping[str, TrustedPath] = field(default_factory=dict)
    """Arguments that come from the task itself, unseen by the model."""
    allow: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Wildcard patterns, one of which an argument must match."""
    blocked_words: Sequence[Annotated[str, Field(min_length=1)]] = ()
    sensitive: Sequence[str] = ()
    """Fields of arguments and results that are masked for people."""
    isolated: bool = False
    """Its functions run in a process of their own, which is killed at the timeout."""
    needs: Sequence[TenantValue] = ()
    """What its functions read from `Context`, such as `secrets.shop_key`. Checked at load."""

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
            lists = may_yield and inspect.isgeneratorfunction(action.function)
            if action.function and is_generator(action.function) and not lists:
                raise ValueError(
                    f"{action.function.__name__} is a generator, so calling it would not run it; "
                    "use return in place of yield"
                )

    def _check_names(self) -> None:
        """Found now, and not when a payment needs undoing."""
        arguments = set(self.parameters.get("properties", ()))
        # A sensitive name may be a result's, but an argument's near miss would leave it unmasked.
        exposed = arguments - set(self.sensitive)
        if slip := misspelt(set(self.sensitive) - arguments, exposed):
            raise ValueError(f"sensitive: {slip}")
        if slip := misspelt(self.parameters.get("required", ()), arguments):
            raise ValueError(f"parameters.required: {slip}")
        wanted = {name: set(getattr(self, name) or ()) for name in ("modifiable", "pin", "allow")}
        for role, action in self.actions.items():
            extras = {"tool": set(), "undo": {"arguments", "result"}}.get(role, {"arguments"})
            for part, used in action.placeholders.items():
                named = {name.partition(".")[0] for name in used if not is_tenants(name)}
                wanted[f"the {part} of the {role}"] = named - extras
            if action.python and role != "tool":
                wanted[role] = set(action.python.required) - extras
        for place, names in wanted.items():
            if unknown := names - arguments:
                raise ValueError(f"{place} needs {min(unknown)!r}, which is not an argument")

    def action(self, role: str) -> Action | None:
        action: Action | None = self if role == "tool" else getattr(self, role)
        return action

    @cached_property
    def actions(self) -> dict[str, Action]:
        roles = ("tool", "undo", "guard", "reconcile")
        return {role: action for role in roles if (action := self.action(role))}

    @cached_property
    def tenant_values(self) -> set[str]:
        """The settings and secrets that a tenant must have to use it."""
        parts = (used for action in self.actions.values() for used in action.placeholders.values())
        return set(filter(is_tenants, set(self.needs).union(*parts)))

    def otherwise(self, fallback: "Next | End | Use | Tool | str") -> Use:
        """What a workflow does when this tool has certainly failed."""
        return Use(self, fallback)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the function itself, as a test would."""
        if self.function is None:
            raise TypeError(f"{self.name} is not a Python function")
        return self.function(*args, **kwargs)

    @property
    def _takes_only_listed_arguments(self) -> bool:
        """Say whether an argument that the schema does not list would do harm.

        Beside a pinned `user_id`, a service may well heed a `userId` too. A request that is laid
        out by hand would drop the argument, although an approver had seen it.
        """
        http = self.http
        in_query = http and http.query is not None and http.method in ("GET", "DELETE")
        laid_out = (http and http.body is not None) or (self.mcp and self.mcp.arguments is not None)
        return bool(self.pin or self.allow or in_query or laid_out)

    @property
    def _undo_takes_result(self) -> bool:
        if (undo := self.undo) is None:
            return False
        if undo.python:
            return "result" in undo.python.names
        used = {name.partition(".")[0] for part in undo.placeholders.values() for name in part}
        http = undo.http
        in_default_body = http and http.body is None and http.method not in ("GET", "DELETE")
        return bool("result" in used or in_default_body)

    def compile(self) -> flow.Tool:
        return flow.Tool(
            name=self.name,
            description=self.description,
            parameters=closed(self.parameters)
            if self._takes_only_listed_arguments
            else self.parameters,
            level=self.level,
            idempotent=self.idempotent,
            timeout=millis(self.timeout),
            retries=self.retries,
            approval=self.approval.compile() if self.approval else None,
            modifiable=None if self.modifiable is None else tuple(self.modifiable),
            final=self.final,
            on_unknown=self.on_unknown,
            has_undo=self.undo is not None,
            has_guard=self.guard is not None,
            has_reconcile=self.reconcile is not None,
            group=self.group,
            max_chars=self.max_chars,
            max_items=self.max_items,
            deadline=millis(self.deadline) if self.deadline else None,
            cost=self.cost,
            needs_requester=self.needs_requester,
            pin=dict(self.pin),
            allow={name: tuple(patterns) for name, patterns in self.allow.items()},
            blocked_words=tuple(self.blocked_words),
            sensitive=tuple(self.sensitive),
            repeatable=self.repeatable,
            settles_within=millis(self.settles_within) if self.settles_within else None,
            undo_takes_result=self._undo_takes_result,
            steers=self.steers,
            untyped=self.untyped,
            notice=self.notice,
        )

    @property
    def returns(self) -> object:
        """The return type of its function, with aliases resolved. It is `Any` if there is none."""
        hint = self.python.hints.get("return", Any) if self.python else Any
        return getattr(hint, "__value__", hint)

    @property
    def untyped(self) -> bool:
        return bool(self.python) and self.returns in (Any, object)

    @property
    def steers(self) -> bool:
        """It declares that its reply can set state or choose the next step."""
        return bool(self.http and self.http.envelope) or "Next" in str(self.returns)


class Options(TypedDict, total=False):
    name: str
    description: str
    level: flow.Level
    idempotent: bool
    repeatable: bool
    notice: bool
    timeout: Duration
    settles_within: Duration
    retries: int
    approval: Approval
    modifiable: Sequence[str]
    undo: AnyFunction | Http | Mcp
    guard: AnyFunction | Http | Mcp
    reconcile: AnyFunction | Http | Mcp
    final: bool
    on_unknown: Literal["ask", "continue"]
    cache: Cache
    group: str
    clean: str | Callable[[Any], str]
    max_chars: int
    max_items: int
    deadline: Duration
    breaker: Breaker
    cost: float
    needs_requester: bool
    pin: Mapping[str, str]
    allow: Mapping[str, Sequence[str]]
    blocked_words: Sequence[str]
    sensitive: Sequence[str]
    isolated: bool
    needs: Sequence[str]


@overload
def tool(function: AnyFunction, /, **options: Unpack[Options]) -> Tool: ...
@overload
def tool(**options: Unpack[Options]) -> Callable[[AnyFunction], Tool]: ...
def tool(
    function: AnyFunction | None = None, /, **options: Unpack[Options]
) -> Tool | Callable[[AnyFunction], Tool]:
    """Make a tool of a typed function. Its schema comes from its signature and docstring."""

    def make(function: AnyFunction) -> Tool:
        python = Function(function)
        settings: dict[str, Any] = {"name": function.__name__, "description": python.description}
        settings.update(options)
        return Tool(function=function, parameters=python.schema(), **settings)

    return make(function) if function else make
