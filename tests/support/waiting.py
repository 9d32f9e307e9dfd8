"""Lets a test wait for a condition instead of sleeping."""

import asyncio
import inspect
import time


async def until(condition, timeout=30):
    """Polls a plain or async function until it returns a true value, and returns that value."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        if time.monotonic() > deadline:
            raise AssertionError(f"never came true: {inspect.getsource(condition).strip()}")
        await asyncio.sleep(0.01)
