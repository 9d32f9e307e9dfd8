"""Lays the changes that admins have made to tools over the configuration file.

A change is checked each time that it is laid on, because the file may have changed beneath it.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from msgspec import Struct

from handrail.config.documents import ConfigError, validated
from handrail.config.file import VARIABLE
from handrail.config.project import Project, link
from handrail.config.strictness import bears_on_safety, loosened
from handrail.config.tenant_values import may_use
from handrail.core.values import Instant, Json, JsonObject, as_text, suggest
from handrail.sdk import Tool
from handrail.sdk.endpoints import FRAMING_HEADERS
from handrail.sdk.placeholders import is_tenants

AS_IN_THE_FILE = "as in the file"
ENDPOINTS = {"tool": "http", "undo": "undo", "guard": "guard", "reconcile": "reconcile"}

_RUNS_CODE = ("function", "mcp", "isolated", "needs", "clean")
_UNSHOWN = (*ENDPOINTS.values(), *_RUNS_CODE)  # They can hold secrets.
_HELD: JsonObject = {"level": "critical", "cache": None}


class Change(Struct, frozen=True, omit_defaults=True):
    """A stored format. The latest change of a tool is the one that counts."""

    tool: str
    by: str
    at: Instant
    settings: (
        JsonObject | None
    )  # Those that differ from the file, null for a default. None: undone.
    agents: tuple[str, ...] = ()  # Only an added tool has any.
    tenant: str | None = None  # The only one that its author may affect.
    changed: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def in_force(history: Sequence[Change]) -> dict[str, Change]:
    latest = {change.tool: change for change in history}
    return {name: change for name, change in latest.items() if change.settings is not None}


def lay_over(declared: Project, history: Sequence[Change]) -> tuple[Project, dict[str, str]]:
    """The result, and by tool why a change had to be left out."""
    project, problems = declared, {}
    for name, change in in_force(history).items():
        try:
            project = apply(project, change)
        except ConfigError as error:
            problems[name] = "; ".join(error.faults)
            if _leaves_unguarded(declared.file.tools.get(name), change):
                with suppress(ConfigError):
                    project = apply(project, Change(name, change.by, change.at, _HELD))
                    problems[name] += "; each call needs approval until it is saved or restored"
    return project, problems


def apply(project: Project, change: Change) -> Project:
    """To a project in which this tool is still as the file has it. Raises ConfigError."""
    name, file = change.tool, project.file
    if faults := list(_misplaced(project, change)):
        raise ConfigError(name, faults)
    tool = _changed(file.tools.get(name), change)
    given = {a: replace(file.agents[a], tools=[*file.agents[a].tools, name]) for a in change.agents}
    file = replace(file, tools={**file.tools, name: tool}, agents={**file.agents, **given})
    project = link(project.path, file, project.beyond_file)
    tenants = users(project, name)
    if change.agents and not tenants:
        raise ConfigError(name, ["no tenant could use it: each has a list of agents or tools"])
    if change.tenant and tenants != {change.tenant}:
        raise ConfigError(name, ["other tenants may use it, and that takes `admin.shared`"])
    return project


def users(project: Project, tool: str) -> set[str]:
    programs = project.versions.values()
    return {name for name, tenant in project.tenants.items() if may_use(tenant, tool, programs)}


def shown(tool: Tool | None) -> JsonObject:
    """The file's settings, as an admin sees them."""
    written = _written(tool) if tool else {}
    return {k: AS_IN_THE_FILE if k in _UNSHOWN else v for k, v in written.items() if k != "name"}


def _leaves_unguarded(tool: Tool | None, lost: Change) -> bool:
    """An admin relies on a safeguard that is gone, and no person would see the calls."""
    if tool is None or tool.approval or tool.level == "critical":
        return False
    return any(bears_on_safety(tool, setting) for setting in lost.settings or ())


def _written(value: Any) -> Json:
    if not is_dataclass(value):
        return list(value) if isinstance(value, tuple) else value
    return {
        field.name: _written(getattr(value, field.name))
        for field in fields(value)
        if getattr(value, field.name)
        != (field.default if field.default_factory is MISSING else field.default_factory())
    }


def _misplaced(project: Project, change: Change) -> Iterator[str]:
    if change.tool in project.tool_data:
        if change.tool not in project.file.tools:
            yield "it is not declared under `tools` in the file, so it is changed where it is"
        elif change.agents:
            yield "the file has a tool of this name, and says which agents have it"
    elif not change.agents:
        yield "the file has no such tool; to add it, give it to at least one agent"
    for agent in set(change.agents) - project.file.agents.keys():
        yield f"the file has no agent {agent!r}; {suggest(agent, project.file.agents)}"


def _changed(declared: Tool | None, change: Change) -> Tool:
    settings = change.settings or {}
    if faults := list(_forbidden(settings)):
        raise ConfigError(change.tool, faults)
    kept = {f.name: getattr(declared, f.name) for f in fields(Tool)} if declared else {}
    merged = {k: v for k, v in (kept | settings | {"name": change.tool}).items() if v is not None}
    tool = validated(Path(change.tool), Tool, merged)
    faults = list(_unsafe_endpoints(tool, settings))
    if declared:
        faults += (
            f"{setting}: this may be less safe than the file's version, so change it in the file"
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
