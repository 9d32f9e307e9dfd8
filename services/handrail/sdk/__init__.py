"""Exports the definitions that users write: tools, agents, workflows and approvals."""

from handrail.sdk.agents import Agent, Conversation, Example, ExampleCall, Intent, Limits
from handrail.sdk.approvals import Approval
from handrail.sdk.context import Context, ToolError, TryAgain
from handrail.sdk.endpoints import Http, Mcp, McpServer
from handrail.sdk.routing import End, Next
from handrail.sdk.tools import Breaker, Cache, Tool, tool
from handrail.sdk.workflows import Ask, Sleep, State, Workflow

__all__ = [
    "Agent",
    "Approval",
    "Ask",
    "Breaker",
    "Cache",
    "Context",
    "Conversation",
    "End",
    "Example",
    "ExampleCall",
    "Http",
    "Intent",
    "Limits",
    "Mcp",
    "McpServer",
    "Next",
    "Sleep",
    "State",
    "Tool",
    "ToolError",
    "TryAgain",
    "Workflow",
    "tool",
]
