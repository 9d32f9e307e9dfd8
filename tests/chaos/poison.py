import os

import handrail

EXIT_CODE = 77


@handrail.tool(level="read")
async def poison(story: int, serial: int, amount: int) -> None:
    """End the worker."""
    os._exit(EXIT_CODE)
