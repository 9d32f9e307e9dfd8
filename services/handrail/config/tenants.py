"""Defines a tenant: its keys and operators, what it may use, and its quotas and budgets."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Annotated, Literal, TypeAlias

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt

from handrail.api.lenient_input import DRY_RUN
from handrail.api.messages import is_own_field
from handrail.config.channels import Webhooks
from handrail.core.model.flow import REQUESTER
from handrail.sdk.fields import Duration, Name, definition, millis, require_filled, require_http_url
from handrail.util.errors import suggest
from handrail.util.time import Millis

Scope: TypeAlias = Literal["submit", "read", "intervene", "admin"]

HASH_PREFIX = "sha256:"
SHORTEST_KEY = 16
_PERIODS = {
    "second": "1s",
    "sec": "1s",
    "minute": "1m",
    "min": "1m",
    "hour": "1h",
    "day": "1d",
    "week": "1w",
}


def _require_key(key: str) -> str:
    if not re.fullmatch(r"[!-~]+", key := key.strip()):
        raise ValueError("a key must be ASCII with no spaces, and not empty")
    # A mistyped hash must not count as a plain key, or anyone who read the file could use it.
    if not re.match(r"(?i)sha-?256\W", key):
        if len(require_filled(key)) < SHORTEST_KEY:
            advice = "`openssl rand -hex 24` makes one"
            raise ValueError(f"a key must have at least {SHORTEST_KEY} characters; {advice}")
        return key
    if not re.fullmatch(rf"{HASH_PREFIX}[0-9a-f]{{64}}", key := key.lower()):
        raise ValueError(f"{HASH_PREFIX} must be followed by 64 hexadecimal digits")
    return key


def hashed(key: str) -> str:
    """Returns the hash of a configured key, which may already be written as `sha256:<hash>`."""
    return key.removeprefix(HASH_PREFIX) if key.startswith(HASH_PREFIX) else hash_of(key)


def hash_of(key: str) -> str:
    """Returns the SHA-256 hash of a plain key."""
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


def _parse_period(text: object) -> object:
    """Turns a word such as `minute` into a duration, and returns anything else as it is."""
    word = str(text).strip().lower()
    if word.startswith(("month", "year")):
        raise ValueError("a period is a second, minute, hour, day or week, or a length such as 30d")
    if word in ("s", "m", "h", "d"):
        return f"1{word}"
    return _PERIODS.get(word.removesuffix("s"), text)


def read_rate(rate: str) -> tuple[int, Millis]:
    """Parses a rate such as `100/minute` into a count and a window. Raises ValueError."""
    if not (match := re.fullmatch(r"\s*([1-9][0-9]{0,6})\s*/\s*(\S.*)", rate)):
        raise ValueError(f"{rate!r} is not a rate such as 100/minute or 5/10s")
    return int(match[1]), millis(_parse_period(match[2]))


def _require_ignorable(name: str) -> str:
    if is_own_field(name) or DRY_RUN.search(name):
        raise ValueError(f"{name!r} names a field of Handrail's own, which cannot be ignored")
    return name


def _shorthand_for(name: str) -> BeforeValidator:
    """Returns a validator that reads a plain string as `{name: string}`."""
    return BeforeValidator(lambda value: {name: value} if isinstance(value, str) else value)


Key = Annotated[str, AfterValidator(_require_key)]


@definition
class ApiKey:
    key: Key = field(repr=False)
    scopes: Sequence[Scope] = ("submit", "read")
    role: str | None = None
    name: Name | None = None
    """Keys with the same name count as one submitter, and may answer each other's questions."""


@definition
class Admin:
    """Gives an operator the right to add and change tools in the console."""

    urls: Sequence[Annotated[str, AfterValidator(require_http_url)]] = ()
    """The URL prefixes that this admin may use in endpoints."""
    shared: bool = False
    """This admin may also change the tools that other tenants use."""


def _admin_from_bool(value: object) -> object:
    if isinstance(value, bool):
        return {} if value else None
    return value


@definition
class Operator:
    api_key: Key | Sequence[Key] | None = field(default=None, repr=False)
    """The operator's key, or several keys during a rotation."""
    accounts: Mapping[str, str] = field(default_factory=dict)
    """The operator's account id in each channel."""
    role: str | None = None
    admin: Annotated[Admin | None, BeforeValidator(_admin_from_bool)] = None

    @property
    def keys(self) -> Sequence[str]:
        return [self.api_key] if isinstance(self.api_key, str) else self.api_key or ()


@definition
class Role:
    """Lists the agents and tools that may be used. A list that is left out allows everything."""

    agents: Sequence[str] | None = None
    tools: Sequence[str] | None = None


@definition
class Quota:
    """Limits the rate and the concurrency of a tenant's calls to one tool or model."""

    rate: str | None = None
    concurrency: PositiveInt | None = None

    def __post_init__(self) -> None:
        if self.rate:
            read_rate(self.rate)


@definition
class Budget:
    """Limits the tokens or the cost that a tenant may spend in each period."""

    per: Annotated[Duration, BeforeValidator(_parse_period)]
    tokens: PositiveInt | None = None
    cost: Annotated[float, Field(ge=1e-6, le=1e9)] | None = None
    on_spent: Literal["wait", "fail", "read_only"] = "wait"

    def __post_init__(self) -> None:
        if (self.tokens is None) == (self.cost is None):
            raise ValueError("a budget needs either tokens or cost, but not both")


@definition
class Tenant(Role):
    """Holds the settings of one customer or team."""

    api_keys: Sequence[Annotated[ApiKey, _shorthand_for("key")]] = ()
    operators: Mapping[str, Operator] = field(default_factory=dict)
    groups: Mapping[str, Sequence[str]] = field(default_factory=dict)
    roles: Mapping[str, Role] = field(default_factory=dict)
    amqp_users: Sequence[str] = ()
    ignore_fields: Sequence[Annotated[str, AfterValidator(_require_ignorable)]] = ()
    """Unknown fields that are ignored in the tenant's tasks, interventions and answers."""
    weight: Annotated[float, Field(ge=0.001, le=1000)] = 1
    max_running: PositiveInt | None = None
    max_queued: PositiveInt | None = None
    quotas: Mapping[str, Annotated[Quota, _shorthand_for("rate")]] = field(default_factory=dict)
    """The quotas, by the name of a tool or a model."""
    budgets: Sequence[Budget] = ()
    settings: Mapping[Name, str] = field(default_factory=dict)
    """Values for tools, such as the addresses of the tenant's own servers."""
    secrets: Mapping[Name, Annotated[str, AfterValidator(require_filled)]] = field(
        default_factory=dict, repr=False
    )
    webhooks: Webhooks | None = None

    def __post_init__(self) -> None:
        if clash := self.operators.keys() & self.groups.keys():
            raise ValueError(f"{min(clash)!r} names both an operator and a group")
        if REQUESTER in (*self.operators, *self.groups):
            raise ValueError(f"the name {REQUESTER!r} is reserved")
        for group, members in self.groups.items():
            if unknown := set(members) - self.operators.keys():
                raise ValueError(f"group {group} lists {min(unknown)!r}, who is not an operator")
        holders: list[ApiKey | Operator] = [*self.api_keys, *self.operators.values()]
        for role in (holder.role for holder in holders):
            if role and role not in self.roles:
                raise ValueError(f"there is no role {role!r}; {suggest(role, self.roles)}")
        periods = [(budget.tokens is None, millis(budget.per)) for budget in self.budgets]
        if len(set(periods)) < len(periods):
            raise ValueError(
                "two budgets limit the same thing (tokens or cost) for the same period"
            )

    def allows(self, role: str | None, kind: Literal["agents", "tools"], name: str) -> bool:
        """Returns True if both the tenant and the role allow an agent or a tool.

        A role that no longer exists allows nothing.
        """
        if role and role not in self.roles:
            return False
        lists = (getattr(holder, kind) for holder in (self, self.roles[role] if role else self))
        return all(allowed is None or name in allowed for allowed in lists)
