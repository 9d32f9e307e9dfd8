"""Model servers: turns a task into a chat request, and the reply into an event."""

from handrail.llm.server import ModelServer

__all__ = ["ModelServer"]
