"""Produces logs, metrics and traces. Only traces can hold a task's content, and only on request."""
