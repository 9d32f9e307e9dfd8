"""The `handrail` command line."""

from handrail.cli.root import main

__all__ = ["main"]
