"""Saves screenshots of the console during browser tests, for people to look at."""

import os
from pathlib import Path


async def save_screenshots(page, name):
    """Saves the whole page and its first screen, if the variable SCREENSHOTS names a directory."""
    if directory := os.environ.get("SCREENSHOTS"):
        await page.screenshot(path=Path(directory, f"{name}-whole.png"), full_page=True)
        await page.screenshot(path=Path(directory, f"{name}.png"))
