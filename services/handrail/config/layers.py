"""Lays the changes that admins have made to tools over the configuration file.

Shared admins' changes go over the file, and each tenant's own changes go over that result. A
tenant's project holds only the tools and programs that differ, and shares the rest.

A change is checked each time that it is laid on, because the file may have changed beneath it.
"""

from collections import ChainMap, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import msgspec

from handrail.config import changes, checks, flows
from handrail.config.changes import ToolChange, in_force
from handrail.config.documents import ConfigError
from handrail.config.program import Program
from handrail.config.project import Project
from handrail.config.strictness import affects_safety
from handrail.config.tenant_values import may_use
from handrail.core.drivers import builtins
from handrail.core.model.flow import REQUESTER
from handrail.sdk import Agent, Tool
from handrail.util.errors import suggest
from handrail.util.json import JsonObject

K = TypeVar("K")
V = TypeVar("V")

_NEEDS_APPROVAL: JsonObject = {"level": "critical", "cache": None, "on_unknown": "ask"}


class Declared:
    """The file's project, indexed to say what each tenant may see of it.

    Where a method takes a tenant, None stands for a shared admin, who may see all of it.
    """

    def __init__(self, project: Project) -> None:
        self.project = project
        python = {d.name: d for d in project.beyond_file if isinstance(d, Agent) and not d.input}
        self.agents: Mapping[str, Agent] = {**python, **project.file.agents}
        self._programs: dict[str, list[Program]] = defaultdict(list)
        for program in project.versions.values():
            for name in program.own_tools:
                self._programs[name].append(program)

    def has_tool(self, tenant: str | None, name: str) -> bool:
        if tenant is None:
            return name in self.project.tools
        return may_use(self.project.tenants[tenant], name, self._programs.get(name, ()))

    def users(self, tool: str) -> Iterator[str]:
        return (tenant for tenant in self.project.tenants if self.has_tool(tenant, tool))

    def programs_with(self, tenant: str | None, tool: str) -> list[Program]:
        return [p for p in self._programs.get(tool, ()) if self.has_agent(tenant, p.flow.name)]

    def has_agent(self, tenant: str | None, name: str) -> bool:
        return tenant is None or self.project.tenants[tenant].allows(None, "agents", name)

    def file_agents(self, tenant: str | None) -> list[str]:
        """Lists the agents that can be given an added tool."""
        return [name for name in self.project.file.agents if self.has_agent(tenant, name)]

    def channels(self, tenant: str | None) -> Collection[str]:
        """Lists the channels through which a card can reach someone in the tenant."""
        channels = self.project.channels
        if tenant is None:
            return channels.keys()
        operators = self.project.tenants[tenant].operators.values()
        return [
            name
            for name, channel in channels.items()
            if tenant in channel.tenants or any(name in o.accounts for o in operators)
        ]

    def people(self, tenant: str) -> set[str]:
        rules = self.project.tenants[tenant]
        return {*rules.operators, *rules.groups}

    def unknown_approvers(self, tenant: str | None, tool: Tool) -> list[str]:
        """Lists the approvers whom no tenant that gets this version of the tool knows."""
        if tool.approval is None:
            return []
        known = set[str]().union(*map(self.people, [tenant] if tenant else self.users(tool.name)))
        named = {who for tier in tool.approval.compile().tiers for who in tier}
        # With no operators listed, the broker's permissions decide who may approve.
        return sorted(named - known - {REQUESTER}) if known else []


@dataclass(frozen=True)
class Layer:
    """The changes of one tenant, or those for all tenants, laid over a project."""

    declared: Declared
    tenant: str | None
    base: Project
    history: Sequence[ToolChange]
    project: Project
    tools: Mapping[str, Tool] = field(default_factory=dict)  # Those added or changed here.
    agents: Mapping[str, Agent] = field(default_factory=dict)  # Those given an added tool.
    problems: Mapping[str, str] = field(default_factory=dict)  # Why a change is set aside.

    @classmethod
    def lay(
        cls, declared: Declared, tenant: str | None, base: Project, history: Sequence[ToolChange]
    ) -> "Layer":
        """Applies each change that counts, and sets aside those that would now be refused."""
        layer, problems = cls(declared, tenant, base, history, base), {}
        for name, change in in_force(history).items():
            try:
                layer = layer.apply(change)
                continue
            except ConfigError as error:
                problems[name] = "; ".join(error.faults)
            except Exception as error:  # No stored change may stop the replicas of all tenants.
                problems[name] = f"applying it raised {type(error).__name__}"
            if _leaves_unguarded(layer.beneath(change), change):
                with suppress(ConfigError):
                    layer = layer.apply(ToolChange(name, change.by, change.at, _NEEDS_APPROVAL))
                    problems[name] += "; each call needs approval until it is saved or restored"
        project = replace(layer.project, interchangeable=set(layer._interchangeable()))
        return replace(layer, project=project, problems=problems)

    def beneath(self, change: ToolChange) -> Tool | None:
        """Returns the tool that a change starts from. An added tool starts from nothing."""
        if change.agents or not self.declared.has_tool(self.tenant, change.tool):
            return None
        return self.base.tools[change.tool]

    def apply(self, change: ToolChange) -> "Layer":
        """Changes a tool that this layer has not changed yet. Raises ConfigError.

        Only the programs that have the tool are compiled again, and only those of this layer's
        tenant, so no fault can name anything of another tenant.
        """
        name, project, before = change.tool, self.project, self.beneath(change)
        if faults := list(self._misplaced(change)):
            raise ConfigError(name, faults)
        tool = changes.changed_tool(before, change)
        if (via := _channel(tool)) and via != _channel(before):
            known = self.declared.channels(self.tenant)
            faults += checks.unknown("approval.via: there is no channel", [via], known)
        compiled = msgspec.structs.replace(tool.compile(), added=bool(change.agents))
        tool_data = _over(project.tool_data, {name: compiled})
        given = {agent: _given(self._agent(agent), name) for agent in change.agents}
        layer = replace(self, tools={**self.tools, name: tool}, agents={**self.agents, **given})
        stale = [project.programs[agent] for agent in given]
        versions = {}
        for program in stale or self.declared.programs_with(self.tenant, name):
            place = f"{'workflows' if program.workflow else 'agents'}.{program.flow.name}"
            try:
                if program.workflow:
                    flow = flows.workflow_flow(program.workflow, tool_data)
                else:
                    flow = flows.agent_flow(layer._agent(program.flow.name), tool_data)
            except ValueError as error:
                faults.append(f"{place}: {error}")
                continue
            faults += (f"{place}: {fault}" for fault in checks.faults(flow, project.models))
            versions[flow.name, flow.version] = replace(program, flow=flow, _narrowed={})
        if faults:
            raise ConfigError(name, list(dict.fromkeys(faults)))
        highest = {n: p for (n, v), p in versions.items() if v == project.programs[n].flow.version}
        project = replace(
            project,
            tools=_over(project.tools, {name: tool}),
            tool_data=tool_data,
            versions=_over(project.versions, versions),
            programs=_over(project.programs, highest),
        )
        return replace(layer, project=project)

    def _interchangeable(self) -> Iterator[str]:
        additions = [change for change in self.history if change.agents]
        # The tasks that 0.1.0 accepted do not say which of their tools were added.
        yield from (c.tool for c in additions if not c.scoped and c.tool in self.tools)
        # An added tool that has moved into the file with the same endpoints is the same tool.
        for name, change in {change.tool: change for change in additions}.items():
            if name in self.base.tools and self.declared.has_tool(self.tenant, name):
                with suppress(Exception):  # `lay` reports what is wrong with a change.
                    added = changes.changed_tool(None, change)
                    if _endpoints(added) == _endpoints(self.base.tools[name]):
                        yield name

    def _agent(self, name: str) -> Agent:
        return self.agents.get(name) or self.declared.agents[name]

    def _misplaced(self, change: ToolChange) -> Iterator[str]:
        name, declared = change.tool, self.declared
        exists = declared.has_tool(self.tenant, name) or name in builtins.TOOLS
        if exists and name not in declared.project.file.tools:
            yield "it is not declared under `tools` in the file, so it is changed where it is"
        elif exists and change.agents:
            yield "the file has a tool of this name, and says which agents have it"
        elif not exists and not change.agents:
            yield "the file has no such tool; to add it, give it to at least one agent"
        elif self.tenant and not self.base.tenants[self.tenant].allows(None, "tools", name):
            yield "the file lists this tenant's `tools`, so no other can be added"
        known = declared.project.file.agents
        for agent in change.agents:
            if agent not in known or not declared.has_agent(self.tenant, agent):
                hint = suggest(agent, declared.file_agents(self.tenant))
                yield f"the file has no agent {agent!r}; {hint}"


@dataclass(frozen=True)
class Layers:
    history: Sequence[ToolChange]  # As it is stored.
    shared: Layer
    by_tenant: Mapping[str, Layer]  # Only tenants that have changed something.
    project: Project

    @property
    def declared(self) -> Declared:
        return self.shared.declared

    def __iter__(self) -> Iterator[Layer]:
        return iter((self.shared, *self.by_tenant.values()))

    def of(self, tenant: str) -> Layer:
        layer = self.by_tenant.get(tenant)
        return layer or Layer.lay(self.declared, tenant, self.shared.project, ())


def lay_over(file: Project, history: Sequence[ToolChange], last: Layers | None = None) -> Layers:
    """Lays all stored changes over the file's project, reusing the layers of `last` that hold."""
    declared = last.declared if last and last.declared.project is file else Declared(file)
    histories = changes.by_tenant(history)
    earlier = {layer.tenant: layer for layer in last or ()}

    def lay(tenant: str | None, base: Project) -> Layer:
        own, layer = histories.get(tenant, []), earlier.get(tenant)
        if layer and layer.base is base and layer.history == own:
            return layer
        return Layer.lay(declared, tenant, base, own)

    shared = lay(None, file)
    by_tenant = {name: lay(name, shared.project) for name in file.tenants if name in histories}
    projects = {name: layer.project for name, layer in by_tenant.items()}
    return Layers(history, shared, by_tenant, replace(shared.project, by_tenant=projects))


def _over(below: Mapping[K, V], above: dict[K, V]) -> Mapping[K, V]:
    """Overrides some entries without copying the file's, which all tenants share."""
    maps: list[Any] = below.maps if isinstance(below, ChainMap) else [{}, below]
    return ChainMap(maps[0] | above, *maps[1:])


def _given(agent: Agent, tool: str) -> Agent:
    return replace(agent, tools=[*agent.tools, tool])


def _endpoints(tool: Tool) -> dict[str, object]:
    return {role: action.http for role, action in tool.actions.items()}


def _channel(tool: Tool | None) -> str | None:
    return tool.approval.via if tool and tool.approval else None


def _leaves_unguarded(tool: Tool | None, lost: ToolChange) -> bool:
    """An admin relies on a safeguard that is gone, and no person would see the calls."""
    if tool is None or tool.approval or tool.level == "critical":
        return False
    return any(affects_safety(tool, setting) for setting in lost.settings or ())
