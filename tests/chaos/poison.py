"""Defines a tool that kills the worker that calls it."""

import os

import handrail

EXIT_CODE = 77


@handrail.tool(level="read")
async def poison(scenario: int, serial: int, amount: int) -> None:
    """End the worker."""
    os._exit(EXIT_CODE)
