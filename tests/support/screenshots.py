import os
from pathlib import Path


async def save_screenshots(page, name):
    """Only when SCREENSHOTS names a directory: of the whole page, and of its first screen."""
    if directory := os.environ.get("SCREENSHOTS"):
        await page.screenshot(path=Path(directory, f"{name}-whole.png"), full_page=True)
        await page.screenshot(path=Path(directory, f"{name}.png"))
