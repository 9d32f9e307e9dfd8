"""Lets an admin list the declared tools, and add, change or restore one."""

import asyncio
import io
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from msgspec.structs import replace
from pydantic import BaseModel, ConfigDict, Field
from ruamel.yaml import YAML

from handrail.api.messages import Refusal
from handrail.channels.signed import is_under
from handrail.config import ConfigError, changes
from handrail.config.changes import ToolChange, active_changes, shown
from handrail.config.documents import parse_yaml
from handrail.config.layers import Layer, Layers
from handrail.config.strictness import loosened
from handrail.core.drivers import builtins
from handrail.engine.auth import Caller
from handrail.engine.context import AppContext
from handrail.intervention.admin.audit_log import record
from handrail.sdk import Tool
from handrail.sdk.fields import Name
from handrail.util.errors import suggest
from handrail.util.hashing import digest
from handrail.util.json import JsonObject
from handrail.util.time import to_datetime

log = logging.getLogger(__name__)

_TEMPLATE = """\
description: What it does, and when to use it.
parameters:
  type: object
  properties:
    id: {type: string}
  required: [id]
http: {method: POST, url: "https://api.example.com/path"}
level: critical
"""


class ToolEdit(BaseModel):
    """An admin's proposed definition of one tool."""

    model_config = ConfigDict(extra="forbid")

    name: Name
    definition: str | None = Field(max_length=50_000)
    """The tool in YAML. Null restores the file's version, or removes an added tool."""
    agents: list[Name] = []
    revision: str = ""
    confirm: bool = False


class Review(BaseModel):
    """The result of checking an edit. `problems` prevent saving, and `warnings` need `confirm`."""

    problems: list[str] = []
    warnings: list[str] = []
    changed: list[str] = []
    saved: bool = False


class PastChange(BaseModel):
    """One entry in a tool's history."""

    by: str | None
    """The admin who made the change. Null if that admin belongs to another tenant."""
    at: datetime
    changed: list[str]
    warnings: list[str]
    reverted: bool


class ToolEntry(BaseModel):
    name: str
    description: str
    level: str
    origin: Literal["file", "changed", "added"]
    shared: bool
    """Whether this admin's change would apply to every tenant that uses the tool."""
    locked: str | None
    """The reason why this admin cannot edit the tool, if there is one."""
    definition: str
    agents: list[str]
    revision: str
    problem: str | None
    history: list[PastChange]


class Catalog(BaseModel):
    tools: list[ToolEntry]
    agents: list[str]
    template: str = _TEMPLATE


@dataclass(frozen=True)
class _EditedTool:
    """One tool as a particular admin sees it.

    `layer` is the set of changes to which this admin's edit would be added: either those of the
    admin's own tenant, or those for all tenants.
    """

    name: str
    layer: Layer
    change: ToolChange | None  # The change of this tool that is in effect in `layer`.
    base_tool: Tool | None  # The tool without that change. None if the file does not declare it.
    history: list[ToolChange]

    @property
    def tool(self) -> Tool | None:
        return self.layer.tools.get(self.name, self.base_tool)

    @property
    def revision(self) -> str:
        """Returns a hash of the tool's current version, so that an outdated edit can be refused."""
        exists = self.change or self.base_tool
        return digest(len(self.history), shown(self.base_tool)) if exists else ""


class ToolEditor:
    """Checks and saves one admin's edits of tools.

    An admin sees only the tools of their tenant. A shared admin, which is one with `admin.shared`,
    also sees every tool in the configuration file.
    """

    def __init__(self, app: AppContext, caller: Caller) -> None:
        if caller.admin is None:
            raise Refusal("not_entitled", "only an operator with `admin` may change tools")
        self._app, self._caller, self._admin = app, caller, caller.admin
        self._viewer = None if caller.admin.shared else caller.tenant

    async def catalog(self) -> Catalog:
        return await asyncio.to_thread(self._catalog, await self._app.overlay.latest())

    async def check(self, edit: ToolEdit) -> Review:
        layers = await self._app.overlay.latest()
        return (await asyncio.to_thread(self._review, layers, edit))[0]

    async def save(self, edit: ToolEdit) -> Review:
        """Saves an edit, unless it has problems or unconfirmed warnings.

        Raises Refusal if the tool is no longer at the edit's revision.
        """
        overlay = self._app.overlay
        while True:
            layers = await overlay.latest()
            review, change = await asyncio.to_thread(self._review, layers, edit)
            if change is None or (review.warnings and not edit.confirm):
                return review
            details = {"tool": change.tool, "changed": change.changed, "warnings": change.warnings}
            await record(self._app, self._caller, "change_tool", None, **details)
            if await overlay.changes.add(change, after=len(layers.history)):
                break
        extra = {"event": "tool_changed", "changed": change.changed, "warnings": change.warnings}
        log.warning("%s changed the tool %s", change.by, change.tool, extra=extra)
        await overlay.latest()
        return review.model_copy(update={"saved": True})

    def _catalog(self, layers: Layers) -> Catalog:
        declared, tenant = layers.declared, self._caller.tenant
        names = {name for name in declared.project.tools if declared.has_tool(self._viewer, name)}
        names.update(active_changes(layers.of(tenant).history))
        names.update(layers.shared.problems if self._admin.shared else ())
        tools = [self._entry(self._edited_tool(layers, name)) for name in sorted(names)]
        return Catalog(tools=tools, agents=declared.file_agents(tenant))

    def _edited_tool(self, layers: Layers, name: str) -> _EditedTool:
        own, shared = layers.of(self._caller.tenant), layers.shared
        history = [change for change in own.history if change.tool == name]
        inherited = [change for change in shared.history if change.tool == name]
        layer, change = own, active_changes(history).get(name)
        is_declared = layers.declared.has_tool(self._viewer, name)
        if self._admin.shared and not change and (is_declared or name in shared.problems):
            layer, change = shared, active_changes(inherited).get(name)
        base_tool = layer.base_tool(change or ToolChange(name, "", 0, None))
        if base_tool or layer is shared:
            history = sorted([*inherited, *history], key=lambda past: past.at)
        return _EditedTool(name, layer, change, base_tool, history)

    def _review(self, layers: Layers, edit: ToolEdit) -> tuple[Review, ToolChange | None]:
        """Returns the review of an edit, and the change to store if the edit has no problems."""
        name, edited = edit.name, self._edited_tool(layers, edit.name)
        if lock := self._lock_reason(edited):
            return Review(problems=[lock]), None
        if edit.revision != edited.revision:
            raise Refusal("conflict", f"{name} exists, or has changed meanwhile; open it again")
        layer, after = edited.layer, edited.base_tool
        by = f"{self._caller.tenant}/{self._caller.name}"
        change = ToolChange(name, by, self._app.now(), None, tenant=layer.tenant, scoped=True)
        if edit.definition is not None:
            is_added = edited.base_tool is None and layer.tenant is not None
            others = [past for past in layer.history if past.tool != name]
            try:
                change = replace(
                    change,
                    settings=_differences(shown(edited.base_tool), edit),
                    agents=tuple(sorted(set(edit.agents))) if is_added else (),
                )
                without = Layer.build(layer.declared, layer.tenant, layer.base, others)
                after = without.apply(change).tools[name]
            except ConfigError as error:
                return Review(problems=list(error.problems)), None
        changed = _changed(edited.change, change)
        if not changed:
            is_reverting = edit.definition is None and self._is_inherited(edited)
            why = "reverting a shared admin's change needs `admin.shared`"
            return Review(problems=[why if is_reverting else "nothing has changed"]), None
        if after and change.settings:
            problems = list(self._url_problems(after, changed, change.settings))
            problems += self._approver_problems(layer, after) if "approval" in changed else ()
            if problems:
                return Review(problems=problems), None
        warnings = list(_warnings(edited, after))
        change = replace(
            change,
            settings=change.settings or None,
            changed=tuple(changed),
            warnings=tuple(warnings),
        )
        return Review(warnings=warnings, changed=changed), change

    def _url_problems(self, tool: Tool, changed: list[str], settings: JsonObject) -> Iterator[str]:
        """Yields a problem for each new endpoint that is outside the admin's `admin.urls`."""
        if self._caller.standing == "developer":
            return
        for role, action in tool.actions.items():
            setting = changes.ENDPOINTS[role]
            is_new = setting in settings and (setting in changed or "agents" in changed)
            if is_new and not is_under(self._admin.urls, action.url or ""):
                allowed = ", ".join(self._admin.urls) or "there are none"
                yield f"{setting}: the url must be under one of your `admin.urls`: {allowed}"

    def _approver_problems(self, layer: Layer, tool: Tool) -> Iterator[str]:
        """Yields a problem for each unknown approver. Hints name only this tenant's people."""
        known = layer.declared.people(self._caller.tenant)
        for who in layer.declared.unknown_approvers(layer.tenant, tool):
            yield f"approval: there is no operator or group {who!r}; {suggest(who, known)}"

    def _lock_reason(self, edited: _EditedTool) -> str | None:
        """Returns the reason why this admin cannot edit the tool, or None if they can."""
        name, declared = edited.name, edited.layer.declared
        if edited.change or not (edited.base_tool or name in builtins.TOOLS):
            return None
        if self._viewer and any(user != self._viewer for user in declared.users(name)):
            return "other tenants may use it, so changing it needs `admin.shared`"
        if name not in declared.project.file.tools:
            return "it comes from Python, OpenAPI or MCP, and is changed there"
        return None

    def _is_inherited(self, edited: _EditedTool) -> bool:
        """Says whether a shared admin's change for all tenants is already part of `base_tool`."""
        declared = edited.layer.declared.project.tools.get(edited.name)
        return edited.base_tool is not None and edited.base_tool is not declared

    def _entry(self, edited: _EditedTool) -> ToolEntry:
        tool, change, layer = edited.tool, edited.change, edited.layer
        lock, added_to = self._lock_reason(edited), change.agents if change else ()
        settings = shown(edited.base_tool) | ((change and change.settings) or {})
        programs = layer.declared.programs_with(layer.tenant, edited.name)
        is_changed = change or self._is_inherited(edited)
        return ToolEntry(
            name=edited.name,
            description=tool.description if tool else "",
            level=tool.level if tool else "",
            origin="added" if added_to else "changed" if is_changed else "file",
            shared=layer.tenant is None,
            locked=lock,
            definition="" if lock else _yaml({k: v for k, v in settings.items() if v is not None}),
            agents=list(added_to) or sorted({p.flow.name for p in programs if edited.base_tool}),
            revision=edited.revision,
            problem=layer.problems.get(edited.name),
            history=[] if lock else [self._past(past) for past in reversed(edited.history)],
        )

    def _past(self, change: ToolChange) -> PastChange:
        return PastChange(
            by=change.by if change.authors_tenant == self._caller.tenant else None,
            at=to_datetime(change.at),
            changed=list(change.changed),
            warnings=list(change.warnings),
            reverted=change.settings is None,
        )


def _differences(declared: JsonObject, edit: ToolEdit) -> JsonObject:
    """Returns the settings in which an edit differs from the declared tool.

    Only these are stored, so that later changes to the file still reach the other settings.
    """
    try:
        written = parse_yaml((edit.definition or "").encode())
    except ValueError as error:
        raise ConfigError(edit.name, [str(error)]) from None
    if not isinstance(written, dict):
        raise ConfigError(edit.name, ["a tool is a mapping of settings, such as `level: read`"])
    if blank := [name for name, value in written.items() if value is None]:
        raise ConfigError(edit.name, [f"{blank[0]}: it is blank; give it a value, or leave it out"])
    names = declared | written
    return {name: written.get(name) for name in names if written.get(name) != declared.get(name)}


def _changed(old: ToolChange | None, new: ToolChange) -> list[str]:
    """Returns the names of the settings that differ between two changes."""
    before, after = (
        {**(c.settings or {}), "agents": c.agents} if c else {"agents": ()} for c in (old, new)
    )
    return [name for name in before | after if before.get(name, ...) != after.get(name, ...)]


def _warnings(edited: _EditedTool, after: Tool | None) -> Iterator[str]:
    """Yields what the admin must confirm before the tool becomes `after`, or is removed."""
    before = edited.tool
    if before and after:
        looser = list(loosened(before, after))
        yield from (f"{s}: this may be less safe, also for running tasks" for s in looser)
        if before.http != after.http and "http" not in looser:
            yield "http: running tasks call the new endpoint too"
    elif before:
        yield "running tasks that call it will wait until it is back, or they are aborted"
    elif after and edited.history:
        yield "a tool had this name before, and tasks that still have it will call this one"


def _yaml(settings: JsonObject) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.width = 1 << 20
    yaml.dump(settings, text)
    return text.getvalue()
