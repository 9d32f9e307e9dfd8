"""Everything that one configuration defines."""

import importlib
import sys
import traceback
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from handrail.config import checks, flows, references, sources, tenant_values
from handrail.config.channels import ChannelSettings as ChannelSettings
from handrail.config.file import ConfigError, ConfigFile, Model, read
from handrail.config.program import Program
from handrail.config.tenants import Tenant
from handrail.core.drivers import builtins
from handrail.core.model import flow as data
from handrail.sdk import Agent, Tool, Workflow
from handrail.sdk.fields import millis
from handrail.util.errors import describe_errors
from handrail.util.json import JsonObject
from handrail.util.json_schema import has_path
from handrail.util.time import Millis

DEFAULT_TENANT = "default"

Definition = Tool | Agent | Workflow[Any]


@dataclass(frozen=True)
class Project:
    models: Mapping[str, Model]
    tenants: Mapping[str, Tenant]
    tools: Mapping[str, Tool]
    tool_data: Mapping[str, data.Tool]
    versions: Mapping[tuple[str, int], Program]
    programs: Mapping[str, Program]  # The highest version of each, which new tasks get.
    channels: Mapping[str, ChannelSettings]
    path: Path
    retention: Millis
    imports: Sequence[str]
    archive: Path | None
    file: ConfigFile
    beyond_file: Sequence[Definition]
    by_tenant: Mapping[str, "Project"] = field(default_factory=dict)
    # The tools that serve a task whether it pinned them as added or as declared.
    interchangeable: Collection[str] = ()

    def of(self, tenant: str) -> "Project":
        """The project as one tenant has it, with the tools that its admins have added."""
        return self.by_tenant.get(tenant, self)

    def has(self, pinned: data.Tool) -> bool:
        """Says whether a task's tool is here. Another tool of the same name does not count."""
        present = self.tool_data.get(pinned.name)
        return present is not None and (
            present.added == pinned.added or pinned.name in self.interchangeable
        )

    def lacks(
        self, flow: data.Flow, role: str, name: str, arguments: JsonObject | None = None
    ) -> str | None:
        """Say what is missing here to run a model, a rule, or a tool in one of its roles.

        `arguments` are those of one call. By default the task may use any that it pinned.
        """
        if role == "model":
            return None if name in self.models else f"model {name}"
        if role == "rule":
            program = self.versions.get((flow.name, flow.version))
            found = program and isinstance(program.flow.steps.get(name), data.RuleStep)
            return None if found else f"rule {name} of {flow.name} version {flow.version}"
        if name in flow.tools and flow.tools[name].builtin:
            return None
        if name not in self.tools:
            return f"tool {name}"
        if not self.has(flow.tools[name]):
            origin = "added in the console" if flow.tools[name].added else "declared before"
            return f"tool {name} as {origin}"
        if not self.tools[name].action(role):
            return f"the {role} of tool {name}"
        gone = self.dropped_argument(flow.tools[name], arguments)
        return f"the argument {gone} of tool {name}" if gone else None

    def dropped_argument(self, pinned: data.Tool, arguments: JsonObject | None) -> str | None:
        """Name an argument that a deploy has renamed or removed, so that a default would run."""
        gone = pinned.argument_paths - self.tool_data[pinned.name].argument_paths
        used = (path for path in sorted(gone) if arguments is None or has_path(arguments, path))
        return ".".join(next(used, ())) or None


def load(path: Path) -> Project:
    """Raises ConfigError."""
    return assemble(path, read(path))


def assemble(path: Path, file: ConfigFile, extra: Sequence[Definition] = ()) -> Project:
    """Raises ConfigError."""
    faults: list[str] = []
    described = list(sources.tools(path, file.openapi, file.mcp, faults))
    if faults:  # Everything that names one of these tools would only repeat them.
        raise ConfigError(path, faults)
    return link(path, file, [*described, *imported(path, file.imports), *extra])


def link(path: Path, file: ConfigFile, beyond_file: Sequence[Definition]) -> Project:
    """Compiles and checks what has been read. Raises ConfigError."""
    faults: list[str] = []
    defined: list[Definition] = [*file.tools.values(), *file.agents.values(), *beyond_file]
    models = {
        name: replace(
            model, chat_template=model.chat_template and path.parent / model.chat_template
        )
        for name, model in file.models.items()
    }
    faults += [
        f"models.{name}.chat_template: there is no file {model.chat_template}"
        for name, model in models.items()
        if model.chat_template and not model.chat_template.is_file()
    ]
    tools: dict[str, Tool] = {}
    for tool in (tool for definition in defined for tool in flows.tools_within(definition)):
        if tools.setdefault(tool.name, tool) is not tool:
            faults.append(f"two different tools are called {tool.name!r}")
    tool_data = builtins.TOOLS | {name: tool.compile() for name, tool in tools.items()}
    versions: dict[tuple[str, int], Program] = {}
    for definition in {id(d): d for d in defined}.values():
        # An agent with `input` is a workflow's step, and takes no tasks of its own.
        is_step = isinstance(definition, Agent) and definition.input
        if isinstance(definition, Tool) or (is_step and definition.name not in file.agents):
            continue
        place = f"{'agents' if isinstance(definition, Agent) else 'workflows'}.{definition.name}"
        try:
            program = _compile(definition, tool_data)
        except ValueError as error:
            faults.append(f"{place}: {error}")
            continue
        faults += (f"{place}: {fault}" for fault in _faults(program, file, versions))
        checks.warn_of_lost_results(program.flow, tools)
        versions[program.flow.name, program.flow.version] = program
    faults += references.faults(file, versions.values(), tool_data)
    tenants = file.tenants or {DEFAULT_TENANT: Tenant()}
    faults += tenant_values.faults(tenants, versions.values(), tools)
    if faults:
        raise ConfigError(path, list(dict.fromkeys(faults)))
    programs = {name: versions[name, version] for name, version in sorted(versions)}
    return Project(
        models=models,
        tenants=tenants,
        tools=tools,
        tool_data=tool_data,
        versions=versions,
        programs=programs,
        channels=file.channels,
        path=path,
        retention=millis(file.retention),
        imports=file.imports,
        archive=file.archive and path.parent / file.archive,
        file=file,
        beyond_file=beyond_file,
    )


def _compile(definition: Agent | Workflow[Any], tools: flows.Tools) -> Program:
    if isinstance(definition, Workflow):
        return Program(flows.workflow_flow(definition, tools), definition, definition.merge_within)
    window = millis(definition.merge_within) if definition.merge_within else None
    return Program(flows.agent_flow(definition, tools), None, window)


def _faults(
    program: Program, file: ConfigFile, others: Mapping[tuple[str, int], Program]
) -> Iterator[str]:
    flow = program.flow
    yield from checks.faults(flow, file.models)
    if program.workflow and program.workflow.one_at_a_time:
        yield from checks.lane_faults(flow, program.workflow.one_at_a_time, program.inputs)
    namesakes = {version for name, version in others if name == flow.name}
    if namesakes & {flow.version, 0} or (namesakes and program.workflow is None):
        yield "it is defined twice"


def imported(path: Path, modules: Sequence[str]) -> Iterator[Definition]:
    """What the modules beside a configuration define. Raises ConfigError."""
    if (directory := str(path.resolve().parent)) not in sys.path:
        sys.path.insert(0, directory)
    for name in modules:
        try:
            module = importlib.import_module(name)
        except Exception as error:
            raise ConfigError(path, [f"imports: {name}: {_describe(error, directory)}"]) from error
        yield from (v for v in vars(module).values() if isinstance(v, Tool | Agent | Workflow))


def _describe(error: Exception, directory: str) -> str:
    what = "; ".join(describe_errors(error)) if isinstance(error, ValidationError) else str(error)
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.filename.startswith(directory) and "site-packages" not in frame.filename:
            return f"{Path(frame.filename).name}, line {frame.lineno}: {what}"
    return what
