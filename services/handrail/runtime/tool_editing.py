"""Lets an admin look at the declared tools, and add, change or restore one."""

import asyncio
import io
import logging
from collections.abc import Iterator
from datetime import datetime
from typing import Literal

from msgspec.structs import replace
from pydantic import BaseModel, ConfigDict, Field
from ruamel.yaml import YAML

from handrail.channels.signed import is_under
from handrail.config import ConfigError, Project, changes
from handrail.config.changes import Change, in_force, shown
from handrail.config.documents import parse_yaml
from handrail.config.strictness import loosened
from handrail.core.flow import REQUESTER
from handrail.core.messages import Refusal
from handrail.core.values import JsonObject, digest, suggest, to_datetime
from handrail.runtime.access import Caller
from handrail.runtime.node import Node
from handrail.runtime.overlay import Layers
from handrail.runtime.trail import record
from handrail.sdk.fields import Name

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
    model_config = ConfigDict(extra="forbid")

    name: Name
    definition: str | None = Field(max_length=50_000)
    """YAML. Null restores the file's version, or removes an added tool."""
    agents: list[Name] = []
    revision: str = ""
    confirm: bool = False


class Review(BaseModel):
    faults: list[str] = []
    warnings: list[str] = []
    changed: list[str] = []
    saved: bool = False


class PastChange(BaseModel):
    by: str
    at: datetime
    changed: list[str]
    warnings: list[str]
    reverted: bool


class ToolEntry(BaseModel):
    name: str
    description: str
    level: str
    origin: Literal["file", "changed", "added"]
    locked: str | None
    definition: str
    agents: list[str]
    revision: str
    problem: str | None
    history: list[PastChange]


class Catalog(BaseModel):
    tools: list[ToolEntry]
    agents: list[str]
    template: str = _TEMPLATE


class ToolEditor:
    def __init__(self, node: Node, caller: Caller) -> None:
        if caller.admin is None:
            raise Refusal("not_entitled", "only an operator with `admin` may change tools")
        self._node, self._caller, self._admin = node, caller, caller.admin

    async def catalog(self) -> Catalog:
        layers = await self._node.overlay.latest()
        names = sorted({*layers.project.tools, *layers.problems})
        tools = [self._entry(layers, name) for name in names if self._sees(layers, name)]
        return Catalog(tools=tools, agents=self._agents(layers, *layers.project.file.agents))

    async def check(self, edit: ToolEdit) -> Review:
        layers = await self._node.overlay.latest()
        return (await asyncio.to_thread(self._review, layers, edit))[0]

    async def save(self, edit: ToolEdit) -> Review:
        """Raises Refusal if the tool is no longer at the edit's revision."""
        overlay = self._node.overlay
        while True:
            layers = await overlay.latest()
            review, change = await asyncio.to_thread(self._review, layers, edit)
            if change is None or (review.warnings and not edit.confirm):
                return review
            about = {"tool": change.tool, "changed": change.changed, "warnings": change.warnings}
            await record(self._node, self._caller, "change_tool", None, **about)
            if await overlay.changes.add(change, after=len(layers.history)):
                break
        extra = {"event": "tool_changed", "changed": change.changed, "warnings": change.warnings}
        log.warning("%s changed the tool %s", change.by, change.tool, extra=extra)
        await overlay.latest()
        return review.model_copy(update={"saved": True})

    def _review(self, layers: Layers, edit: ToolEdit) -> tuple[Review, Change | None]:
        name, caller = edit.name, self._caller
        if lock := self._lock(layers, name):
            return Review(faults=[lock]), None
        if edit.revision != _revision(layers, name):
            raise Refusal("conflict", f"{name} exists, or has changed meanwhile; open it again")
        others = [change for change in layers.history if change.tool != name]
        project = changes.lay_over(layers.declared, others)[0]
        change = Change(name, f"{caller.tenant}/{caller.name}", self._node.now(), None)
        try:
            if edit.definition is not None:
                added = name not in project.tools
                change = replace(
                    change,
                    settings=_differences(shown(project.tools.get(name)), edit),
                    agents=tuple(sorted(set(edit.agents))) if added else (),
                    tenant=None if self._admin.shared else caller.tenant,
                )
                project = changes.apply(project, change)
        except ConfigError as error:
            return Review(faults=list(error.faults)), None
        changed = _changed(in_force(layers.history).get(name), change)
        faults = list(self._beyond_grant(project, name, changed, change.settings or {}))
        if "approval" in changed and edit.definition is not None:
            faults += _strangers(project, name)
        if faults or not changed:
            return Review(faults=faults or ["nothing has changed"]), None
        warnings = list(_warnings(layers, project, name))
        change = replace(
            change,
            settings=change.settings or None,
            changed=tuple(changed),
            warnings=tuple(warnings),
        )
        return Review(warnings=warnings, changed=changed), change

    def _beyond_grant(
        self, project: Project, name: str, changed: list[str], settings: JsonObject
    ) -> Iterator[str]:
        if self._caller.standing == "developer" or not settings:
            return
        for role, action in project.tools[name].actions.items():
            setting = changes.ENDPOINTS[role]
            is_new = setting in settings and (setting in changed or "agents" in changed)
            if is_new and not is_under(self._admin.urls, action.url or ""):
                allowed = ", ".join(self._admin.urls) or "there are none"
                yield f"{setting}: the url must be under one of your `admin.urls`: {allowed}"

    def _tenants(self, layers: Layers, name: str) -> set[str]:
        """Those that a change of the tool concerns. One that nobody uses yet concerns all."""
        change = in_force(layers.history).get(name)
        if name not in layers.project.tools and change and change.tenant:
            return {change.tenant}
        return changes.users(layers.project, name) or set(layers.project.tenants)

    def _sees(self, layers: Layers, name: str) -> bool:
        if name not in layers.project.tools or changes.users(layers.project, name):
            return self._admin.shared or self._caller.tenant in self._tenants(layers, name)
        return self._admin.shared

    def _lock(self, layers: Layers, name: str) -> str | None:
        project = layers.project
        if name not in project.tool_data and name not in layers.problems:
            return None
        if not self._admin.shared and self._tenants(layers, name) != {self._caller.tenant}:
            return "other tenants may use it, and that takes `admin.shared`"
        if name not in project.file.tools and name not in layers.problems:
            return "it comes from Python, OpenAPI or MCP, and is changed there"
        return None

    def _agents(self, layers: Layers, *names: str) -> list[str]:
        tenant = layers.project.tenants[self._caller.tenant]
        return [name for name in names if self._admin.shared or tenant.allows(None, "agents", name)]

    def _entry(self, layers: Layers, name: str) -> ToolEntry:
        tool, declared = layers.project.tools.get(name), layers.declared.tools.get(name)
        change, lock = in_force(layers.history).get(name), self._lock(layers, name)
        settings = shown(declared) | ((change and change.settings) or {})
        having = (agent for agent, p in layers.project.programs.items() if name in p.flow.tools)
        history = [_past(c) for c in reversed(layers.history) if c.tool == name]
        return ToolEntry(
            name=name,
            description=tool.description if tool else "",
            level=tool.level if tool else "",
            origin="file" if change is None else "added" if change.agents else "changed",
            locked=lock,
            definition="" if lock else _yaml({k: v for k, v in settings.items() if v is not None}),
            agents=self._agents(layers, *having),
            revision=_revision(layers, name),
            problem=layers.problems.get(name),
            history=[] if lock else history,
        )


def _revision(layers: Layers, name: str) -> str:
    if name not in layers.project.tools and name not in layers.problems:
        return ""
    count = sum(change.tool == name for change in layers.history)
    return digest(count, shown(layers.declared.file.tools.get(name)))


def _differences(declared: JsonObject, edit: ToolEdit) -> JsonObject:
    """Only these are stored, so that the file's other settings go on following the file."""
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


def _changed(old: Change | None, new: Change) -> list[str]:
    before, after = (
        {**(c.settings or {}), "agents": c.agents} if c else {"agents": ()} for c in (old, new)
    )
    return [name for name in before | after if before.get(name, ...) != after.get(name, ...)]


def _strangers(project: Project, name: str) -> Iterator[str]:
    """Approvers whom none of the tool's tenants knows, so that nobody could decide."""
    approval = project.tool_data[name].approval
    tenants = [project.tenants[user] for user in changes.users(project, name)]
    known = {who for tenant in tenants for who in (*tenant.operators, *tenant.groups)}
    named = {who for tier in approval.tiers for who in tier} if approval and known else set()
    for who in sorted(named - known - {REQUESTER}):
        yield f"approval: there is no operator or group {who!r}; {suggest(who, known)}"


def _warnings(layers: Layers, project: Project, name: str) -> Iterator[str]:
    before, after = layers.project.tools.get(name), project.tools.get(name)
    if before and after:
        looser = list(loosened(before, after))
        yield from (f"{s}: this may be less safe, also for running tasks" for s in looser)
        if before.http != after.http and "http" not in looser:
            yield "http: running tasks call the new endpoint too"
    elif before:
        yield "running tasks that call it will wait until it is back, or they are aborted"
    elif after and any(change.tool == name for change in layers.history):
        yield "a tool had this name before, and tasks that still have it will call this one"


def _past(change: Change) -> PastChange:
    return PastChange(
        by=change.by,
        at=to_datetime(change.at),
        changed=list(change.changed),
        warnings=list(change.warnings),
        reverted=change.settings is None,
    )


def _yaml(settings: JsonObject) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.width = 1 << 20
    yaml.dump(settings, text)
    return text.getvalue()
