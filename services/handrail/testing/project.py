"""Loads a project for a test, without needing production's addresses or secrets.

If a connection setting uses an unset environment variable, it gets a stand-in value:
`http://unset.invalid/<variable>`. A test that tries to use the setting can then be told which
variable to set.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from pydantic_core import to_json

from handrail.config import Project
from handrail.config.documents import read_yaml
from handrail.config.file import VARIABLE, from_document
from handrail.config.flows import tools_within
from handrail.config.program import Program
from handrail.config.project import assemble
from handrail.sdk import Agent, Workflow
from handrail.sdk.agents import AgentUse
from handrail.util.json import JsonObject

Definition: TypeAlias = Agent | Workflow[Any]

CONFIG = "handrail.yaml"

# These keys only say how to reach a model's or a tool's server, and so affect nothing that a task
# decides.
_CONNECTION_KEYS = {"url", "api_key", "headers", "query", "body", "env", "command"}
_CONNECTION_KEYS |= {"settings", "secrets"}
# These keys of a tenant matter only on a fleet.
_FLEET_ONLY_KEYS = {"api_keys", "amqp_users", "webhooks", "weight", "max_running", "max_queued"}
_FLEET_ONLY_KEYS |= {"quotas", "budgets"}
# A test never opens a channel, so this class need not exist.
_NO_CHANNEL = {"kind": "handrail.testing:NeverOpened"}
_STAND_IN = re.compile(r"http://unset\.invalid/([\w.-]+)")


def find_config(start: Path) -> Path:
    """Returns $HANDRAIL_CONFIG, or else the nearest handrail.yaml in `start` or above it."""
    if configured := os.environ.get("HANDRAIL_CONFIG"):
        return Path(configured)
    folders = (start, *start.resolve().parents)
    return next((f / CONFIG for f in folders if (f / CONFIG).is_file()), start / CONFIG)


def load(path: Path, *extra: Definition) -> Project:
    """Returns the configured project, with the `extra` definitions added. Raises ConfigError."""
    document = read_yaml(path, "name the project's configuration with `config`")
    if isinstance(document, dict):
        document = _with_stand_ins(_without_fleet_settings(document), ())
    return assemble(path, from_document(path, document), extra)


def minimal_project(definition: Definition) -> Project:
    """Returns the smallest project in which an agent or workflow object can run."""
    tools = list(tools_within(definition))
    steps = definition.steps.values() if isinstance(definition, Workflow) else ()
    approvals = filter(None, [*(t.approval for t in tools), *(step.approval for step in steps)])
    tenant: JsonObject = {"settings": {}, "secrets": {}}
    for value in (value for tool in tools for value in tool.tenant_values):
        kind, _, name = value.partition(".")
        tenant[kind][name] = _stand_in(value)
    model = {"kind": "openai", "url": _stand_in("config")}
    document = {
        "models": dict.fromkeys(_model_names(definition), model),
        "channels": {approval.via: _NO_CHANNEL for approval in approvals if approval.via},
        "tenants": {"default": tenant},
    }
    path = Path(definition.name)  # There is no file, so errors name the definition instead.
    return assemble(path, from_document(path, document), [definition])


def with_program(project: Project, program: Program) -> Project:
    """Returns the project with `program` as the version that new tasks get."""
    return replace(project, programs={**project.programs, program.flow.name: program})


def unset_variable(*settings: object) -> str | None:
    """Returns the name of the first unset variable that the settings need, if there is one."""
    found = _STAND_IN.search(to_json(settings, fallback=str).decode())
    return found[1] if found else None


def _stand_in(name: str) -> str:
    return f"http://unset.invalid/{name}"


def _without_fleet_settings(document: JsonObject) -> JsonObject:
    """Returns the configuration without what only a fleet needs.

    Operators and channels keep their names, because approvals refer to them.
    """
    reduced = {k: v for k, v in document.items() if k not in ("retention", "archive")}
    if isinstance(channels := reduced.get("channels"), dict):
        reduced["channels"] = dict.fromkeys(channels, _NO_CHANNEL)
    if isinstance(tenants := reduced.get("tenants"), dict):
        reduced["tenants"] = {
            name: _tenant_without_fleet_settings(tenant) for name, tenant in tenants.items()
        }
    return reduced


def _tenant_without_fleet_settings(tenant: Any) -> Any:
    if not isinstance(tenant, dict):
        return tenant
    reduced = {key: value for key, value in tenant.items() if key not in _FLEET_ONLY_KEYS}
    if isinstance(operators := reduced.get("operators"), dict):
        reduced["operators"] = {name: {} for name in operators}
    return reduced


def _with_stand_ins(node: Any, path: tuple[object, ...]) -> Any:
    if isinstance(node, dict):
        return {key: _with_stand_ins(value, (*path, key)) for key, value in node.items()}
    if isinstance(node, list):
        return [_with_stand_ins(item, path) for item in node]
    if not isinstance(node, str) or not _is_connection(path):
        return node
    # These are the variables that are not escaped and have no default.
    required = (m[2] for m in VARIABLE.finditer(node) if not m[1] and m[3] is None)
    return next((_stand_in(name) for name in required if name not in os.environ), node)


def _is_connection(path: tuple[object, ...]) -> bool:
    """Returns True if the value at this path in the file only says how to reach a server."""
    is_model_setting = path[0] == "models" and path[2:3] in (("name",), ("extra_body",))
    return path[0] != "agents" and (is_model_setting or not _CONNECTION_KEYS.isdisjoint(path[2:]))


def _model_names(definition: Definition) -> Iterator[str]:
    parts = (
        [s.does for s in definition.steps.values()]
        if isinstance(definition, Workflow)
        else [definition]
    )
    for agent in (part.agent if isinstance(part, AgentUse) else part for part in parts):
        if isinstance(agent, Agent):
            intent = agent.intent.model if agent.intent else None
            yield from filter(None, (agent.model, intent, agent.summarize_with))
