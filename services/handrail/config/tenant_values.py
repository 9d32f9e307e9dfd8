"""Checks that each tenant has the settings and secrets of every tool that it may use."""

from collections.abc import Collection, Iterator, Mapping

from handrail.config.program import Program
from handrail.config.tenants import Tenant
from handrail.sdk import Tool, ToolError
from handrail.sdk.fields import require_http_url
from handrail.sdk.placeholders import Filler, origin


def problems(
    tenants: Mapping[str, Tenant], programs: Collection[Program], tools: Mapping[str, Tool]
) -> Iterator[str]:
    """Yields a message for each tool that needs a setting or a secret which a tenant lacks.

    Also yields one if the tenant's settings or secrets make the tool's URL invalid.
    """
    with_values = [tool for tool in tools.values() if tool.tenant_values]
    for name, tenant in tenants.items():
        for tool in (tool for tool in with_values if may_use(tenant, tool.name, programs)):
            try:
                for value in sorted(tool.tenant_values):
                    Filler({}, tenant.settings, tenant.secrets).value(value)
                servers(tool, tenant)
            except ToolError as error:
                yield f"tenants.{name}: {error}, which the tool {tool.name} needs"
            except ValueError as error:
                yield f"tenants.{name}: with its values, the url of {tool.name} {error}"


def servers(tool: Tool, tenant: Tenant) -> list[str]:
    """Returns the origins that a tool and its companions call for this tenant.

    Raises ToolError if the tenant lacks a value, and ValueError if an origin is not a valid URL.
    """
    filler = Filler({}, tenant.settings, tenant.secrets)
    urls = (action.url for action in tool.actions.values())
    return [require_http_url(filler.url(origin(url))) for url in urls if url]


def may_use(tenant: Tenant, tool: str, programs: Collection[Program]) -> bool:
    """Returns True if the tenant is allowed the tool, and an agent or a workflow that has it."""
    return tenant.allows(None, "tools", tool) and any(
        tool in program.flow.tools and tenant.allows(None, "agents", program.flow.name)
        for program in programs
    )
