"""Holds the reference agents, which `handrail demo` runs and `handrail init` starts from."""
