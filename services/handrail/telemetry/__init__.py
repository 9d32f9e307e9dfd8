"""Logs and metrics. Neither holds what a task is about."""
