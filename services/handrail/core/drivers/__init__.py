"""Decides which calls to make: by a workflow's graph, or by asking an agent's model."""
