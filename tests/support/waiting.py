import asyncio
import inspect
import time


async def until(condition, timeout=30):
    """Poll a plain or async function until it gives something true, and return that."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        if time.monotonic() > deadline:
            raise AssertionError(f"never came true: {inspect.getsource(condition).strip()}")
        await asyncio.sleep(0.01)
