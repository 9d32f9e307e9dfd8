"""The changes that admins make to tools: how one is stored, whose it is, and what it may do."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from handrail.config.documents import ConfigError, validated
from handrail.config.file import VARIABLE
from handrail.config.strictness import loosened
from handrail.sdk import Tool
from handrail.sdk.endpoints import FRAMING_HEADERS
from handrail.sdk.placeholders import is_tenants
from handrail.util.json import Json, JsonObject, as_text
from handrail.util.time import Instant

AS_IN_THE_FILE = "as in the file"
ENDPOINTS = {"tool": "http", "undo": "undo", "guard": "guard", "reconcile": "reconcile"}

_RUNS_CODE = ("function", "mcp", "isolated", "needs", "clean")
_UNSHOWN = (*ENDPOINTS.values(), *_RUNS_CODE)  # They can hold secrets.


class ToolChange(Struct, frozen=True, omit_defaults=True):
    """A stored format. Of one tenant's changes to a tool, the latest is the one that counts."""

    tool: str
    by: str  # "<tenant>/<operator>"
    at: Instant
    # The settings that differ from the file, null for a default. None takes the change back.
    settings: JsonObject | None
    agents: tuple[str, ...] = ()  # Only an added tool has any.
    tenant: str | None = None  # The tenant that it holds for. None: all that use the tool.
    changed: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    scoped: bool = False  # False in changes stored by 0.1.0, where `tenant` may be missing.

    @property
    def authors_tenant(self) -> str:
        return self.by.partition("/")[0]


def by_tenant(history: Iterable[ToolChange]) -> dict[str | None, list[ToolChange]]:
    """Groups stored changes by the tenant that they hold for. None has those for all tenants."""
    groups: dict[str | None, list[ToolChange]] = defaultdict(list)
    for change in _with_tenants(history):
        groups[change.tenant].append(change)
    return dict(groups)


def _with_tenants(history: Iterable[ToolChange]) -> Iterator[ToolChange]:
    """Fills in the tenant of changes stored by 0.1.0, which kept one change per tool name."""
    standing: dict[str, ToolChange] = {}
    for change in history:
        if change.scoped:
            yield change
            continue
        replaced, tenant = standing.pop(change.tool, None), change.tenant
        if replaced and change.settings is None:
            tenant = replaced.tenant
        elif change.agents and tenant is None:
            tenant = (replaced.tenant if replaced else None) or change.authors_tenant
        if replaced and replaced.tenant != tenant:
            yield ToolChange(change.tool, change.by, change.at, None, tenant=replaced.tenant)
        yield (placed := replace(change, tenant=tenant))
        if placed.settings is not None:
            standing[change.tool] = placed


def in_force(history: Iterable[ToolChange]) -> dict[str, ToolChange]:
    """Returns the change that counts for each tool, given the history of one tenant."""
    latest = {change.tool: change for change in history}
    return {name: change for name, change in latest.items() if change.settings is not None}


def shown(tool: Tool | None) -> JsonObject:
    """The file's settings, as an admin sees them."""
    written = _written(tool) if tool else {}
    return {k: AS_IN_THE_FILE if k in _UNSHOWN else v for k, v in written.items() if k != "name"}


def _written(value: Any) -> Json:
    if not is_dataclass(value):
        return list(value) if isinstance(value, tuple) else value
    return {
        field.name: _written(getattr(value, field.name))
        for field in fields(value)
        if getattr(value, field.name)
        != (field.default if field.default_factory is MISSING else field.default_factory())
    }


def changed_tool(declared: Tool | None, change: ToolChange) -> Tool:
    """Applies a change to a tool, or builds an added tool. Raises ConfigError."""
    settings = change.settings or {}
    if faults := list(_forbidden(settings)):
        raise ConfigError(change.tool, faults)
    kept = {f.name: getattr(declared, f.name) for f in fields(Tool)} if declared else {}
    merged = {k: v for k, v in (kept | settings | {"name": change.tool}).items() if v is not None}
    tool = validated(Path(change.tool), Tool, merged)
    faults = list(_unsafe_endpoints(tool, settings))
    if declared:
        faults += (
            f"{setting}: this may be less safe than what the file or a shared admin has set, "
            "so change it there"
            for setting in loosened(declared, tool)
        )
    if faults:
        raise ConfigError(change.tool, faults)
    return tool


def _forbidden(settings: JsonObject) -> Iterator[str]:
    for name, value in settings.items():
        if name in (*_RUNS_CODE, "name"):
            yield f"{name}: only the file can set this"
        elif VARIABLE.search(as_text(value)):
            yield f"{name}: only the file can use environment variables"
        elif value == AS_IN_THE_FILE:
            yield f"{name}: the file has none"


def _unsafe_endpoints(tool: Tool, settings: JsonObject) -> Iterator[str]:
    """A new endpoint replaces the file's whole, so it inherits no credentials either."""
    for role, action in tool.actions.items():
        if (name := ENDPOINTS[role]) not in settings:
            continue
        if action.http is None:
            yield f"{name}: only the file can call anything but `http`"
        elif any(map(is_tenants, set().union(*action.placeholders.values()))):
            yield f"{name}: only the file can use a tenant's settings and secrets"
        elif any(header.lower() in FRAMING_HEADERS for header in action.http.headers):
            yield f"{name}: only the file can set {', '.join(FRAMING_HEADERS)}"
