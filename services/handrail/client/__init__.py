"""Provides the Python clients of the HTTP API. They import neither `sdk` nor any service."""

from handrail.client.clients import AsyncClient, Client, HandrailError

__all__ = ["AsyncClient", "Client", "HandrailError"]
