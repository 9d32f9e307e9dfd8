"""What users import. Every name here is also `handrail.<name>`."""

from handrail.core.messages import RequestView, TaskView, Verdict
from handrail.sdk.agents import Agent, Conversation, Example, ExampleCall, Intent, Limits
from handrail.sdk.approvals import Approval
from handrail.sdk.client import AsyncClient, Client, HandrailError
from handrail.sdk.context import Context, ToolError, TryAgain
from handrail.sdk.endpoints import Http, Mcp, McpServer
from handrail.sdk.routing import End, Next
from handrail.sdk.tools import Breaker, Cache, Tool, tool
from handrail.sdk.workflows import Ask, Sleep, State, Workflow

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
