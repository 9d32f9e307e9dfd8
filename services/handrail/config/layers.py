"""Applies the changes that admins have made to tools on top of the configuration file.

There are two layers. The changes of shared admins (operators with `admin.shared`) are for all
tenants, and apply to the file. Each tenant's own changes apply to that result. A tenant's `Project`
holds only the tools and programs that differ, and shares the rest.

A change is validated each time that it is applied, because the file may have changed since.
"""

from collections import ChainMap, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import msgspec

from handrail.config import changes, checks, flows
from handrail.config.changes import ToolChange, active_changes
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

# If a change can no longer be applied, and may have added a safeguard, the tool gets these settings
# instead. They make every call wait for approval.
_NEEDS_APPROVAL: JsonObject = {"level": "critical", "cache": None, "on_unknown": "ask"}


class Declared:
    """Indexes the file's project, to say which parts of it each tenant may see.

    Where a method takes a tenant, None stands for a shared admin, who may see everything.
    """

    def __init__(self, project: Project) -> None:
        self.project = project
        from_modules = {
            d.name: d for d in project.imported_definitions if isinstance(d, Agent) and not d.input
        }
        self.agents: Mapping[str, Agent] = {**from_modules, **project.file.agents}
        self._programs: dict[str, list[Program]] = defaultdict(list)
        for program in project.versions.values():
            for name in program.own_tools:
                self._programs[name].append(program)

    def has_tool(self, tenant: str | None, name: str) -> bool:
        if tenant is None:
            return name in self.project.tools
        return may_use(self.project.tenants[tenant], name, self._programs.get(name, ()))

    def users(self, tool: str) -> Iterator[str]:
        """Yields the tenants that may use a tool."""
        return (tenant for tenant in self.project.tenants if self.has_tool(tenant, tool))

    def programs_with(self, tenant: str | None, tool: str) -> list[Program]:
        return [p for p in self._programs.get(tool, ()) if self.has_agent(tenant, p.flow.name)]

    def has_agent(self, tenant: str | None, name: str) -> bool:
        return tenant is None or self.project.tenants[tenant].allows(None, "agents", name)

    def file_agents(self, tenant: str | None) -> list[str]:
        """Lists the tenant's agents that the file declares. Only these can be given a new tool."""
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
        """Returns the names of a tenant's operators and groups."""
        settings = self.project.tenants[tenant]
        return {*settings.operators, *settings.groups}

    def unknown_approvers(self, tenant: str | None, tool: Tool) -> list[str]:
        """Lists the tool's approvers who are neither operators nor groups of the tenant.

        If `tenant` is None, lists those who are unknown to every tenant that may use the tool.
        """
        if tool.approval is None:
            return []
        known = set[str]().union(*map(self.people, [tenant] if tenant else self.users(tool.name)))
        named = {who for tier in tool.approval.compile().tiers for who in tier}
        # If no operators are listed, any name is accepted, because RabbitMQ's permissions then
        # decide who may approve.
        return sorted(named - known - {REQUESTER}) if known else []


@dataclass(frozen=True)
class Layer:
    """Holds one tenant's changes, or the changes for all tenants, and the resulting project."""

    declared: Declared
    tenant: str | None  # None in the layer for all tenants.
    base: Project  # The project before this layer's changes.
    history: Sequence[ToolChange]
    project: Project
    tools: Mapping[str, Tool] = field(default_factory=dict)  # The tools added or changed here.
    agents: Mapping[str, Agent] = field(default_factory=dict)  # The agents given an added tool.
    # The reason why each skipped change could not be applied, by tool name.
    problems: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def build(
        cls, declared: Declared, tenant: str | None, base: Project, history: Sequence[ToolChange]
    ) -> "Layer":
        """Builds a layer from the changes in effect, skipping any that are no longer valid."""
        layer = cls(declared, tenant, base, history, base)
        problems = {}
        for name, change in active_changes(history).items():
            try:
                layer = layer.apply(change)
                continue
            except ConfigError as error:
                problems[name] = "; ".join(error.problems)
            except Exception as error:  # One bad change must not stop a service for all tenants.
                problems[name] = f"applying it raised {type(error).__name__}"
            if _leaves_unguarded(layer.base_tool(change), change):
                with suppress(ConfigError):
                    layer = layer.apply(ToolChange(name, change.by, change.at, _NEEDS_APPROVAL))
                    problems[name] += "; each call needs approval until it is saved or restored"
        project = replace(layer.project, interchangeable=set(layer._interchangeable_tools()))
        return replace(layer, project=project, problems=problems)

    def base_tool(self, change: ToolChange) -> Tool | None:
        """Returns the tool that a change applies to, or None if the change adds a tool."""
        if change.agents or not self.declared.has_tool(self.tenant, change.tool):
            return None
        return self.base.tools[change.tool]

    def apply(self, change: ToolChange) -> "Layer":
        """Returns a copy of this layer with the change applied. Call it at most once for a tool.

        Raises ConfigError. Only this tenant's programs that have the tool are compiled again, so an
        error cannot reveal anything about another tenant.
        """
        name = change.tool
        project = self.project
        before = self.base_tool(change)
        if problems := list(self._target_problems(change)):
            raise ConfigError(name, problems)
        tool = changes.changed_tool(before, change)
        if (via := _channel(tool)) and via != _channel(before):
            known = self.declared.channels(self.tenant)
            problems += checks.unknown("approval.via: there is no channel", [via], known)
        compiled = msgspec.structs.replace(tool.compile(), added=bool(change.agents))
        tool_data = _overlay(project.tool_data, {name: compiled})
        extended_agents = {agent: _with_tool(self._agent(agent), name) for agent in change.agents}
        layer = replace(
            self, tools={**self.tools, name: tool}, agents={**self.agents, **extended_agents}
        )
        agent_programs = [project.programs[agent] for agent in extended_agents]
        versions = {}
        for program in agent_programs or self.declared.programs_with(self.tenant, name):
            place = f"{'workflows' if program.workflow else 'agents'}.{program.flow.name}"
            try:
                if program.workflow:
                    flow = flows.workflow_flow(program.workflow, tool_data)
                else:
                    flow = flows.agent_flow(layer._agent(program.flow.name), tool_data)
            except ValueError as error:
                problems.append(f"{place}: {error}")
                continue
            problems += (f"{place}: {problem}" for problem in checks.problems(flow, project.models))
            versions[flow.name, flow.version] = replace(program, flow=flow, _narrowed={})
        if problems:
            raise ConfigError(name, list(dict.fromkeys(problems)))
        highest = {n: p for (n, v), p in versions.items() if v == project.programs[n].flow.version}
        project = replace(
            project,
            tools=_overlay(project.tools, {name: tool}),
            tool_data=tool_data,
            versions=_overlay(project.versions, versions),
            programs=_overlay(project.programs, highest),
        )
        return replace(layer, project=project)

    def _interchangeable_tools(self) -> Iterator[str]:
        """Yields the tool names for `Project.interchangeable`."""
        additions = [change for change in self.history if change.agents]
        # Include the tools that were added under Handrail 0.1.0, because the flow snapshots of
        # that release do not mark them as `added`.
        yield from (c.tool for c in additions if not c.scoped and c.tool in self.tools)
        # An added tool that has moved into the file with the same endpoints is the same tool.
        for name, change in {change.tool: change for change in additions}.items():
            if name in self.base.tools and self.declared.has_tool(self.tenant, name):
                with suppress(Exception):  # An invalid change is reported when it is applied.
                    added = changes.changed_tool(None, change)
                    if _endpoints(added) == _endpoints(self.base.tools[name]):
                        yield name

    def _agent(self, name: str) -> Agent:
        return self.agents.get(name) or self.declared.agents[name]

    def _target_problems(self, change: ToolChange) -> Iterator[str]:
        """Yields a message if this layer may not change that tool, or give it to those agents."""
        name = change.tool
        declared = self.declared
        exists = declared.has_tool(self.tenant, name) or name in builtins.TOOLS
        if exists and name not in declared.project.file.tools:
            yield "it is not declared under `tools` in the file, so change it at its source"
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
    """Holds the layer for all tenants, each tenant's own layer, and the resulting project."""

    history: Sequence[ToolChange]  # All changes, in the order in which they were stored.
    shared: Layer
    by_tenant: Mapping[str, Layer]  # Only tenants that have changed something.
    project: Project

    @property
    def declared(self) -> Declared:
        return self.shared.declared

    def __iter__(self) -> Iterator[Layer]:
        return iter((self.shared, *self.by_tenant.values()))

    def of(self, tenant: str) -> Layer:
        """Returns a tenant's layer, which is empty if the tenant has changed nothing."""
        layer = self.by_tenant.get(tenant)
        return layer or Layer.build(self.declared, tenant, self.shared.project, ())


def apply_changes(
    file: Project, history: Sequence[ToolChange], last: Layers | None = None
) -> Layers:
    """Applies all stored changes to the file's project, reusing the unchanged layers of `last`."""
    declared = last.declared if last and last.declared.project is file else Declared(file)
    histories = changes.by_tenant(history)
    earlier = {layer.tenant: layer for layer in last or ()}

    def layer_for(tenant: str | None, base: Project) -> Layer:
        own_history = histories.get(tenant, [])
        layer = earlier.get(tenant)
        if layer and layer.base is base and layer.history == own_history:
            return layer
        return Layer.build(declared, tenant, base, own_history)

    shared = layer_for(None, file)
    by_tenant = {
        name: layer_for(name, shared.project) for name in file.tenants if name in histories
    }
    projects = {name: layer.project for name, layer in by_tenant.items()}
    return Layers(history, shared, by_tenant, replace(shared.project, by_tenant=projects))


def _overlay(below: Mapping[K, V], above: dict[K, V]) -> Mapping[K, V]:
    """Returns `below` with some entries overridden. The file's shared entries are not copied."""
    maps: list[Any] = below.maps if isinstance(below, ChainMap) else [{}, below]
    return ChainMap(maps[0] | above, *maps[1:])


def _with_tool(agent: Agent, tool: str) -> Agent:
    return replace(agent, tools=[*agent.tools, tool])


def _endpoints(tool: Tool) -> dict[str, object]:
    return {role: action.http for role, action in tool.actions.items()}


def _channel(tool: Tool | None) -> str | None:
    return tool.approval.via if tool and tool.approval else None


def _leaves_unguarded(tool: Tool | None, skipped: ToolChange) -> bool:
    """Returns True if the tool needs no approval, and the skipped change affected its safety."""
    if tool is None or tool.approval or tool.level == "critical":
        return False
    return any(affects_safety(tool, setting) for setting in skipped.settings or ())
