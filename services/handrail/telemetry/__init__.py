"""Logs, metrics and traces. None holds what a task is about, unless traces are asked to."""
