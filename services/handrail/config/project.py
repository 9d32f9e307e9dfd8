"""Loads a configuration into a `Project`, which holds everything that it defines."""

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
from handrail.core.model import flow as stored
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
    """Holds the checked and compiled contents of one `handrail.yaml` and its modules."""

    models: Mapping[str, Model]
    tenants: Mapping[str, Tenant]
    tools: Mapping[str, Tool]
    tool_data: Mapping[str, stored.Tool]  # The compiled tools, including the built-in ones.
    versions: Mapping[tuple[str, int], Program]  # Every program, by its name and version.
    programs: Mapping[str, Program]  # The highest version of each program, which new tasks get.
    channels: Mapping[str, ChannelSettings]
    path: Path
    retention: Millis
    imports: Sequence[str]
    archive: Path | None
    file: ConfigFile
    # The definitions from Python modules, OpenAPI and MCP.
    imported_definitions: Sequence[Definition]
    # The projects of the tenants whose admins have changed tools.
    by_tenant: Mapping[str, "Project"] = field(default_factory=dict)
    # The names of the tools for which `has` ignores whether a task's flow snapshot says that the
    # tool was added in the console or declared in the file.
    interchangeable: Collection[str] = ()

    def of(self, tenant: str) -> "Project":
        """Returns the project as one tenant sees it, with its admins' changes to tools."""
        return self.by_tenant.get(tenant, self)

    def has(self, snapshot: stored.Tool) -> bool:
        """Returns True if this project has a tool from a flow snapshot.

        A tool added in the console and a declared tool of the same name are different tools,
        unless that name is in `interchangeable`.
        """
        current = self.tool_data.get(snapshot.name)
        return current is not None and (
            current.added == snapshot.added or snapshot.name in self.interchangeable
        )

    def lacks(
        self, flow: stored.Flow, role: str, name: str, arguments: JsonObject | None = None
    ) -> str | None:
        """Returns what this project lacks to run `name`, such as "tool refund", or None if nothing.

        `role` is "model", "rule", "tool", "guard", "undo" or "reconcile". If the `arguments` of a
        call are given, the current tool must still take those. Otherwise it must take every
        argument that it has in the flow snapshot.
        """
        if role == "model":
            return None if name in self.models else f"model {name}"
        if role == "rule":
            program = self.versions.get((flow.name, flow.version))
            found = program and isinstance(program.flow.steps.get(name), stored.RuleStep)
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
        dropped = self.dropped_argument(flow.tools[name], arguments)
        return f"the argument {dropped} of tool {name}" if dropped else None

    def dropped_argument(self, snapshot: stored.Tool, arguments: JsonObject | None) -> str | None:
        """Returns an argument that a deploy has renamed or removed since the snapshot, or None.

        Running the call anyway would silently use a default in place of that argument's value.
        """
        dropped = snapshot.argument_paths - self.tool_data[snapshot.name].argument_paths
        used = (path for path in sorted(dropped) if arguments is None or has_path(arguments, path))
        return ".".join(next(used, ())) or None


def load(path: Path) -> Project:
    """Reads a configuration file and builds its project. Raises ConfigError."""
    return assemble(path, read(path))


def assemble(path: Path, file: ConfigFile, extra: Sequence[Definition] = ()) -> Project:
    """Builds a project from a parsed file, its tool sources and its imports. Raises ConfigError."""
    problems: list[str] = []
    described = list(sources.tools(path, file.openapi, file.mcp, problems))
    if problems:  # Going on would only add an error for each use of the missing tools.
        raise ConfigError(path, problems)
    return _compile_project(path, file, [*described, *imported(path, file.imports), *extra])


def _compile_project(
    path: Path, file: ConfigFile, imported_definitions: Sequence[Definition]
) -> Project:
    """Compiles and checks the definitions that have been read. Raises ConfigError."""
    problems: list[str] = []
    defined: list[Definition] = [*file.tools.values(), *file.agents.values(), *imported_definitions]
    models = {
        name: replace(
            model, chat_template=model.chat_template and path.parent / model.chat_template
        )
        for name, model in file.models.items()
    }
    problems += [
        f"models.{name}.chat_template: there is no file {model.chat_template}"
        for name, model in models.items()
        if model.chat_template and not model.chat_template.is_file()
    ]
    tools: dict[str, Tool] = {}
    for tool in (tool for definition in defined for tool in flows.tools_within(definition)):
        if tools.setdefault(tool.name, tool) is not tool:
            problems.append(f"two different tools are called {tool.name!r}")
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
            problems.append(f"{place}: {error}")
            continue
        problems += (
            f"{place}: {problem}" for problem in _program_problems(program, file, versions)
        )
        checks.warn_of_lost_results(program.flow, tools)
        versions[program.flow.name, program.flow.version] = program
    problems += references.problems(file, versions.values(), tool_data)
    tenants = file.tenants or {DEFAULT_TENANT: Tenant()}
    problems += tenant_values.problems(tenants, versions.values(), tools)
    if problems:
        raise ConfigError(path, list(dict.fromkeys(problems)))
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
        imported_definitions=imported_definitions,
    )


def _compile(definition: Agent | Workflow[Any], tools: flows.Tools) -> Program:
    if isinstance(definition, Workflow):
        return Program(flows.workflow_flow(definition, tools), definition, definition.merge_within)
    window = millis(definition.merge_within) if definition.merge_within else None
    return Program(flows.agent_flow(definition, tools), None, window)


def _program_problems(
    program: Program, file: ConfigFile, others: Mapping[tuple[str, int], Program]
) -> Iterator[str]:
    flow = program.flow
    yield from checks.problems(flow, file.models)
    if program.workflow and program.workflow.one_at_a_time:
        yield from checks.serial_key_problems(flow, program.workflow.one_at_a_time, program.inputs)
    other_versions = {version for name, version in others if name == flow.name}
    if other_versions & {flow.version, 0} or (other_versions and program.workflow is None):
        yield "it is defined twice"


def imported(path: Path, modules: Sequence[str]) -> Iterator[Definition]:
    """Imports modules from a configuration's directory, and yields their definitions.

    Raises ConfigError.
    """
    if (directory := str(path.resolve().parent)) not in sys.path:
        sys.path.insert(0, directory)
    for name in modules:
        try:
            module = importlib.import_module(name)
        except Exception as error:
            raise ConfigError(
                path, [f"imports: {name}: {_describe_import_error(error, directory)}"]
            ) from error
        yield from (v for v in vars(module).values() if isinstance(v, Tool | Agent | Workflow))


def _describe_import_error(error: Exception, directory: str) -> str:
    """Returns an error's message, with the line of the user's code that caused it."""
    message = (
        "; ".join(describe_errors(error)) if isinstance(error, ValidationError) else str(error)
    )
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.filename.startswith(directory) and "site-packages" not in frame.filename:
            return f"{Path(frame.filename).name}, line {frame.lineno}: {message}"
    return message
