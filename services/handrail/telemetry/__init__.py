"""Produces logs, metrics and traces. Traces hold a task's content only if that is turned on."""
