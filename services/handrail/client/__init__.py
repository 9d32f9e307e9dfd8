"""The Python clients of the HTTP API. They import nothing of the services or of `sdk`."""

from handrail.client.clients import AsyncClient, Client, HandrailError

__all__ = ["AsyncClient", "Client", "HandrailError"]
