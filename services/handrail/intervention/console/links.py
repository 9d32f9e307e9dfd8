"""Builds links to the console's pages.

All pages are at the top level and link relatively, so a proxy may serve them under any path.
"""

from urllib.parse import urlencode


def link(page: str, /, **query: object) -> str:
    """Returns a relative link to a page, without the query parameters that are empty."""
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"./{page}?{urlencode(given)}" if given else f"./{page}"


def link_to(public_url: str, task_id: str, request_id: str, language: str) -> str:
    """Returns the absolute link for a card. It holds no secret, and opening it decides nothing."""
    return public_url.rstrip("/") + link("request", task=task_id, id=request_id, lang=language)[1:]
