"""Defines, groups and validates the changes that admins make to tools in the console."""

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
from handrail.sdk.placeholders import is_tenant_value
from handrail.util.json import Json, JsonObject, as_text
from handrail.util.time import Instant

AS_IN_THE_FILE = "as in the file"
# The name of the setting that holds the endpoint of the tool itself, and of each companion.
ENDPOINTS = {"tool": "http", "undo": "undo", "guard": "guard", "reconcile": "reconcile"}

_CODE_SETTINGS = ("function", "mcp", "isolated", "needs", "clean")
_HIDDEN_SETTINGS = (*ENDPOINTS.values(), *_CODE_SETTINGS)  # These can hold secrets.


class ToolChange(Struct, frozen=True, omit_defaults=True):
    """Records an admin's change to a tool. Only a tenant's latest change to a tool is in effect.

    This is a stored format.
    """

    tool: str
    by: str  # "<tenant>/<operator>"
    at: Instant
    # The settings that differ from the file. A null value resets that setting to its default.
    # If `settings` itself is None, this change reverts the earlier change.
    settings: JsonObject | None
    agents: tuple[str, ...] = ()  # If this change adds a new tool, the agents that get it.
    tenant: str | None = None  # The tenant that the change applies to, or None for all tenants.
    changed: tuple[str, ...] = ()  # The settings that differ from the previous change.
    warnings: tuple[str, ...] = ()
    scoped: bool = False  # False in changes stored by 0.1.0, where `tenant` may be missing.

    @property
    def authors_tenant(self) -> str:
        return self.by.partition("/")[0]


def by_tenant(history: Iterable[ToolChange]) -> dict[str | None, list[ToolChange]]:
    """Groups stored changes by the tenant that they apply to. The key None means all tenants."""
    groups: dict[str | None, list[ToolChange]] = defaultdict(list)
    for change in _with_tenants(history):
        groups[change.tenant].append(change)
    return dict(groups)


def _with_tenants(history: Iterable[ToolChange]) -> Iterator[ToolChange]:
    """Yields the changes, and fills in `tenant` for those that Handrail 0.1.0 stored.

    In 0.1.0 only one change per tool name was in effect, across all tenants. So where such a change
    replaced another tenant's change, a revert for that other tenant is yielded first.
    """
    in_effect: dict[str, ToolChange] = {}
    for change in history:
        if change.scoped:
            yield change
            continue
        replaced = in_effect.pop(change.tool, None)
        tenant = change.tenant
        if replaced and change.settings is None:
            tenant = replaced.tenant
        elif change.agents and tenant is None:
            tenant = (replaced.tenant if replaced else None) or change.authors_tenant
        if replaced and replaced.tenant != tenant:
            yield ToolChange(change.tool, change.by, change.at, None, tenant=replaced.tenant)
        with_tenant = replace(change, tenant=tenant)
        yield with_tenant
        if with_tenant.settings is not None:
            in_effect[change.tool] = with_tenant


def active_changes(history: Iterable[ToolChange]) -> dict[str, ToolChange]:
    """Returns the change that is in effect for each tool, given the history of one tenant."""
    latest = {change.tool: change for change in history}
    return {name: change for name, change in latest.items() if change.settings is not None}


def shown(tool: Tool | None) -> JsonObject:
    """Returns a tool's settings as an admin sees them, with those that can hold secrets hidden."""
    settings = _without_defaults(tool) if tool else {}
    return {
        k: AS_IN_THE_FILE if k in _HIDDEN_SETTINGS else v
        for k, v in settings.items()
        if k != "name"
    }


def _without_defaults(value: Any) -> Json:
    """Returns a definition as plain data, without the fields that have their default value."""
    if not is_dataclass(value):
        return list(value) if isinstance(value, tuple) else value
    return {
        field.name: _without_defaults(getattr(value, field.name))
        for field in fields(value)
        if getattr(value, field.name)
        != (field.default if field.default_factory is MISSING else field.default_factory())
    }


def changed_tool(declared: Tool | None, change: ToolChange) -> Tool:
    """Applies a change to a tool, or builds an added tool. Raises ConfigError."""
    settings = change.settings or {}
    if problems := list(_forbidden_settings(settings)):
        raise ConfigError(change.tool, problems)
    inherited = {f.name: getattr(declared, f.name) for f in fields(Tool)} if declared else {}
    merged = {
        k: v for k, v in (inherited | settings | {"name": change.tool}).items() if v is not None
    }
    tool = validated(Path(change.tool), Tool, merged)
    problems = list(_unsafe_endpoints(tool, settings))
    if declared:
        problems += (
            f"{setting}: this may be less safe than what the file or a shared admin has set, "
            "so change it there"
            for setting in loosened(declared, tool)
        )
    if problems:
        raise ConfigError(change.tool, problems)
    return tool


def _forbidden_settings(settings: JsonObject) -> Iterator[str]:
    """Yields a message for each setting that an admin may not write."""
    for name, value in settings.items():
        if name in (*_CODE_SETTINGS, "name"):
            yield f"{name}: only the file can set this"
        elif VARIABLE.search(as_text(value)):
            yield f"{name}: only the file can use environment variables"
        elif value == AS_IN_THE_FILE:
            yield f"{name}: the file has none"


def _unsafe_endpoints(tool: Tool, settings: JsonObject) -> Iterator[str]:
    """Yields a message for each endpoint in `settings` that only the file may declare.

    A new endpoint replaces the file's endpoint entirely, so it inherits no credentials from it.
    """
    for role, action in tool.actions.items():
        if (name := ENDPOINTS[role]) not in settings:
            continue
        if action.http is None:
            yield f"{name}: only the file can call anything but `http`"
        elif any(map(is_tenant_value, set().union(*action.placeholders.values()))):
            yield f"{name}: only the file can use a tenant's settings and secrets"
        elif any(header.lower() in FRAMING_HEADERS for header in action.http.headers):
            yield f"{name}: only the file can set {', '.join(FRAMING_HEADERS)}"
