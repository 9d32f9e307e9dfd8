"""Runs LLM agents with durable steps, safe side effects and people in the loop."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from handrail.sdk import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        # Loaded on first use, so that `handrail --help` does not pay for pydantic and httpx.
        return getattr(import_module("handrail.sdk"), name)
