"""What users import. Every name here is also `handrail.<name>`."""

from importlib import import_module
from typing import TYPE_CHECKING

from handrail.core.messages import RequestView, TaskView, Verdict
from handrail.sdk.agents import Agent, Conversation, Example, ExampleCall, Intent, Limits
from handrail.sdk.approvals import Approval
from handrail.sdk.context import Context, ToolError, TryAgain
from handrail.sdk.endpoints import Http, Mcp, McpServer
from handrail.sdk.routing import End, Next
from handrail.sdk.tools import Breaker, Cache, Tool, tool
from handrail.sdk.workflows import Ask, Sleep, State, Workflow

if TYPE_CHECKING:
    from handrail.sdk.client import AsyncClient, Client, HandrailError
else:

    def __getattr__(name: str) -> object:
        # A service has no use for the clients, which would slow its start by a sixth.
        if name not in __all__:
            raise AttributeError(f"handrail has no {name!r}")
        return getattr(import_module("handrail.sdk.client"), name)


__all__ = [
    "Agent",
    "Approval",
    "Ask",
    "AsyncClient",
    "Breaker",
    "Cache",
    "Client",
    "Context",
    "Conversation",
    "End",
    "Example",
    "ExampleCall",
    "HandrailError",
    "Http",
    "Intent",
    "Limits",
    "Mcp",
    "McpServer",
    "Next",
    "RequestView",
    "Sleep",
    "State",
    "TaskView",
    "Tool",
    "ToolError",
    "TryAgain",
    "Verdict",
    "Workflow",
    "tool",
]
