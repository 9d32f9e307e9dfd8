"""Calls tools: Python functions, HTTP endpoints and MCP servers."""

from handrail.executor.pool import ResourcePool
from handrail.executor.tool_executor import ToolExecutor

__all__ = ["ResourcePool", "ToolExecutor"]
