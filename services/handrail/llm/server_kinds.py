"""Picks the endpoint class for a model's `kind`, and records that kind in a prompt's style.

A *style* is a protocol and a kind of server, written as `<protocol>/<kind>`. The journal stores it
with each model reply, because both parts are needed to rebuild the prompt.
"""

from handrail.llm.capabilities import Capabilities
from handrail.llm.endpoint import Endpoint
from handrail.llm.openai import OpenAIEndpoint
from handrail.llm.tgi.endpoint import TgiEndpoint

ENDPOINTS: dict[str, type[Endpoint]] = {"openai": OpenAIEndpoint, "tgi": TgiEndpoint}
_DEFAULT_KIND = "openai"  # For this kind, a style is just the protocol's name.


def format_style(protocol: str, kind: str) -> str:
    return protocol if kind == _DEFAULT_KIND else f"{protocol}/{kind}"


def parse_style(style: str) -> tuple[str, Capabilities]:
    """Returns the name of the style's protocol, and the capabilities of its kind of server."""
    protocol, _, kind = style.partition("/")
    return protocol, ENDPOINTS[kind or _DEFAULT_KIND].capabilities
