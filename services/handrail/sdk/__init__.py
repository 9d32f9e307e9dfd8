"""What users import. Every name here is also `handrail.<name>`."""

from handrail.core.messages import RequestView, TaskView, Verdict
from handrail.sdk.agents import Agent, Conversation, Example, ExampleCall, Intent, Limits
from handrail.sdk.approvals import Approval
from handrail.sdk.client import AsyncClient, Client, HandrailError
from handrail.sdk.context import Context, ToolError, TryAgain
from handrail.sdk.routing import End, Next
from handrail.sdk.tools import Breaker, Cache, Http, Tool, tool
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
