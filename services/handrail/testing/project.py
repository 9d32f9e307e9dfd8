"""Loads a project for testing, which needs none of production's secrets."""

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

# Under these keys is how to reach a service, which changes nothing that a task decides.
_CONNECTION = {"url", "api_key", "headers", "query", "body", "env", "command"}
_CONNECTION |= {"settings", "secrets"}
_FLEET_ONLY = {"api_keys", "amqp_users", "webhooks", "weight", "max_running", "max_queued"}
_FLEET_ONLY |= {"quotas", "budgets"}
_NO_CHANNEL = {"kind": "handrail.testing:NeverOpened"}
_STAND_IN = re.compile(r"http://unset\.invalid/([\w.-]+)")


def find_config(start: Path) -> Path:
    if named := os.environ.get("HANDRAIL_CONFIG"):
        return Path(named)
    folders = (start, *start.resolve().parents)
    return next((f / CONFIG for f in folders if (f / CONFIG).is_file()), start / CONFIG)


def load(path: Path, *extra: Definition) -> Project:
    """Raises ConfigError."""
    document = read_yaml(path, "name the project's configuration with `config`")
    if isinstance(document, dict):
        document = _with_stand_ins(_without_the_fleet(document), ())
    return assemble(path, from_document(path, document), extra)


def around(definition: Definition) -> Project:
    """The smallest project in which a Python object can run."""
    tools = list(tools_within(definition))
    steps = definition.steps.values() if isinstance(definition, Workflow) else ()
    approvals = filter(None, [*(t.approval for t in tools), *(step.approval for step in steps)])
    tenant: JsonObject = {"settings": {}, "secrets": {}}
    for value in (value for tool in tools for value in tool.tenant_values):
        kind, _, name = value.partition(".")
        tenant[kind][name] = _stand_in(value)
    model = {"kind": "openai", "url": _stand_in("config")}
    document = {
        "models": dict.fromkeys(_models(definition), model),
        "channels": {approval.via: _NO_CHANNEL for approval in approvals if approval.via},
        "tenants": {"default": tenant},
    }
    path = Path(definition.name)  # What errors are said to be about.
    return assemble(path, from_document(path, document), [definition])


def offering(project: Project, program: Program) -> Project:
    """The project, with this as the version that new tasks get."""
    return replace(project, programs={**project.programs, program.flow.name: program})


def missing_from(*settings: object) -> str | None:
    """The name of what one of these settings has only a stand-in for."""
    found = _STAND_IN.search(to_json(settings, fallback=str).decode())
    return found[1] if found else None


def _stand_in(name: str) -> str:
    return f"http://unset.invalid/{name}"


def _without_the_fleet(document: JsonObject) -> JsonObject:
    """People and channels keep their names, which approvals use."""
    kept = {key: value for key, value in document.items() if key not in ("retention", "archive")}
    if isinstance(channels := kept.get("channels"), dict):
        kept["channels"] = dict.fromkeys(channels, _NO_CHANNEL)
    if isinstance(tenants := kept.get("tenants"), dict):
        kept["tenants"] = {name: _tenant(tenant) for name, tenant in tenants.items()}
    return kept


def _tenant(tenant: Any) -> Any:
    if not isinstance(tenant, dict):
        return tenant
    kept = {key: value for key, value in tenant.items() if key not in _FLEET_ONLY}
    if isinstance(operators := kept.get("operators"), dict):
        kept["operators"] = {name: {} for name in operators}
    return kept


def _with_stand_ins(node: Any, path: tuple[object, ...]) -> Any:
    if isinstance(node, dict):
        return {key: _with_stand_ins(value, (*path, key)) for key, value in node.items()}
    if isinstance(node, list):
        return [_with_stand_ins(item, path) for item in node]
    if not isinstance(node, str) or not _is_connection(path):
        return node
    needed = (m[2] for m in VARIABLE.finditer(node) if not m[1] and m[3] is None)
    return next((_stand_in(name) for name in needed if name not in os.environ), node)


def _is_connection(path: tuple[object, ...]) -> bool:
    is_models = path[0] == "models" and path[2:3] in (("name",), ("extra_body",))
    return path[0] != "agents" and (is_models or not _CONNECTION.isdisjoint(path[2:]))


def _models(definition: Definition) -> Iterator[str]:
    parts = (
        [s.does for s in definition.steps.values()]
        if isinstance(definition, Workflow)
        else [definition]
    )
    for agent in (part.agent if isinstance(part, AgentUse) else part for part in parts):
        if isinstance(agent, Agent):
            intent = agent.intent.model if agent.intent else None
            yield from filter(None, (agent.model, intent, agent.summarize_with))
