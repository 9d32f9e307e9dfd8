"""Every page is at the top level and links relatively, so a proxy may serve them under any path."""

from urllib.parse import urlencode


def link(page: str, /, **query: object) -> str:
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"./{page}?{urlencode(given)}" if given else f"./{page}"


def link_to(public_url: str, task_id: str, request_id: str, language: str) -> str:
    """A card's link. It holds no secret, and opening it decides nothing."""
    return public_url.rstrip("/") + link("request", task=task_id, id=request_id, lang=language)[1:]
