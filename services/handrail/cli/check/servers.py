"""Connects to every server that a configuration names, without changing anything on it."""

import asyncio
from collections import defaultdict
from contextlib import suppress

from yarl import URL

from handrail.bus import Broker
from handrail.cli.check import changes, stranded
from handrail.cli.check.finding import Finding
from handrail.config import Model, Project, tenant_values
from handrail.config.layers import apply_changes
from handrail.core.model.flow import AgentStep
from handrail.engine.context import ServiceSettings
from handrail.http_client import HttpClient
from handrail.llm import Models
from handrail.sdk import ToolError
from handrail.store import Store, StoreUnavailable, UnsafeStore

TIMEOUT_SECONDS = 10


async def examine(project: Project | None, fleet: ServiceSettings) -> list[Finding]:
    probes = [_reach_broker(fleet)]
    if project:
        tool_models = _models_with_tools(project)
        probes += (
            reach_model(name, model, name in tool_models) for name, model in project.models.items()
        )
        probes += (_reach_tool_host(*host, tools) for host, tools in _tool_hosts(project).items())
    redis_findings, other_findings = await asyncio.gather(
        reach_redis(project, fleet), asyncio.gather(*probes)
    )
    return [redis_findings[0], *other_findings, *redis_findings[1:]]


async def reach_model(name: str, model: Model, with_tools: bool = False) -> Finding:
    """Checks that a model's server answers. `with_tools` also checks that it can call tools."""
    http_client = HttpClient()
    try:
        models = Models({name: model}, http_client)
        problems = await asyncio.wait_for(models.problems(name), TIMEOUT_SECONDS)
        if with_tools and not problems:
            problems = await models.tool_problems(name)
    except TimeoutError:
        problems = [f"no reply within {TIMEOUT_SECONDS} s"]
    finally:
        await http_client.close()
    answers = f"{', '.join(map(_address, model.urls))} answers"
    return Finding(not problems, f"model {name}", "; ".join(problems) or answers)


def _models_with_tools(project: Project) -> set[str]:
    """Returns the names of the models that may be offered tools."""
    steps = (step for program in project.programs.values() for step in program.flow.steps.values())
    names = {s.agent.model for s in steps if isinstance(s, AgentStep) and s.agent.tools}
    return names | {model.fallback for model in project.models.values() if model.fallback}


async def reach_redis(project: Project | None, fleet: ServiceSettings) -> list[Finding]:
    """Returns a finding on Redis itself, followed by those on the data that it holds."""
    store = Store(fleet.redis_url, fleet.namespace)
    try:
        await store.open()
        await store.check_replicas()
        stored = await _check_stored_data(project, store) if project else []
    except (StoreUnavailable, UnsafeStore) as error:
        return [Finding(False, "Redis", str(error))]
    finally:
        await store.close()
    address = store.address
    durable = "trusted to be durable" if address.trusted else "durable"
    return [Finding(True, "Redis", f"{address.place} answers and is {durable}"), *stored]


async def _check_stored_data(project: Project, store: Store) -> list[Finding]:
    """Checks the stored tool changes and live tasks against the project that would be deployed."""
    layers = apply_changes(project, await store.tool_changes.read())
    return changes.examine(layers) + await stranded.examine(layers.project, store)


async def _reach_broker(fleet: ServiceSettings) -> Finding:
    async def connect() -> None:
        await (await Broker(fleet.amqp_url, fleet.namespace).connect("check")).close()

    # aiormq reports some failures by cancelling its caller. `gather` runs `connect` as a separate
    # asyncio task, so such a cancellation comes back as a value like any other error.
    (error,) = await asyncio.gather(connect(), return_exceptions=True)
    address = _address(fleet.amqp_url)
    if error:
        return Finding(False, "RabbitMQ", f"cannot use {address}: {_cause(error)}")
    return Finding(True, "RabbitMQ", f"{address} answers")


def _tool_hosts(project: Project) -> dict[tuple[str | None, int | None], set[str]]:
    """Returns the names of the tools that call each host and port."""
    hosts = defaultdict(set)
    for name, tool in project.tools.items():
        for tenant in project.tenants.values():
            # A tenant that lacks a setting that the URL needs is skipped, because it cannot use the
            # tool. Loading the configuration has already checked that.
            with suppress(ToolError, ValueError):
                for url in map(URL, tenant_values.servers(tool, tenant)):
                    hosts[url.host, url.port].add(name)
    return hosts


async def _reach_tool_host(host: str | None, port: int | None, tools: set[str]) -> Finding:
    """Opens a connection and sends nothing, because any HTTP request might have an effect."""
    subject = f"tool{'s' if len(tools) > 1 else ''} {', '.join(sorted(tools))}"
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(host, port), TIMEOUT_SECONDS)
    except (OSError, UnicodeError) as error:
        return Finding(False, subject, f"cannot connect to {host}:{port}: {_cause(error)}")
    writer.close()
    return Finding(True, subject, f"{host}:{port} takes connections")


def _address(url: str) -> str:
    """Returns a URL's host and port, leaving out the parts that may hold a secret."""
    return URL(url).host_port_subcomponent or URL(url).path


def _cause(error: BaseException) -> str:
    return str(error) or type(error).__name__
