"""Wraps an HTTP request to the console, and renders the response."""

from collections.abc import Mapping
from typing import Any

from aiohttp import web
from jinja2 import Environment, PackageLoader, StrictUndefined

from handrail.api.describe import duration, number
from handrail.api.messages import Refusal
from handrail.engine.auth import Caller
from handrail.engine.context import AppContext
from handrail.intervention.console.i18n import Translator, as_json, legible, request_text
from handrail.intervention.console.links import link
from handrail.util.hashing import digest
from handrail.util.json import encode, parse
from handrail.util.text import shorten
from handrail.util.time import to_datetime

LANGUAGE_COOKIE = "handrail-language"

_TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
    # Escape invisible and direction-changing characters in every string that a template prints.
    finalize=lambda value: legible(value) if type(value) is str else value,
)
_TEMPLATES.globals.update(link=link, request_text=request_text)
_TEMPLATES.filters.update(
    json=as_json, duration=duration, number=number, shorten=shorten, moment=to_datetime
)


class Browser:
    """Holds one HTTP request with its session token and language, and builds its response."""

    caller: Caller  # This is set only after the session has been checked.

    def __init__(self, app: AppContext, request: web.Request) -> None:
        self.app = app
        self.request = request
        self.query = request.query
        # Each fleet has its own cookie name, because one machine may run several fleets, and
        # browsers share a host's cookies between its ports.
        self.cookie_name = f"handrail-{digest(app.settings.namespace, app.settings.dev_key)[:8]}"
        session_token = request.cookies.get(self.cookie_name, "")
        self.session_token = session_token if session_token.isascii() else ""
        self.csrf_token = digest("csrf", self.session_token)
        language = (
            self.query.get("lang")
            or request.cookies.get(LANGUAGE_COOKIE)
            or request.headers.get("Accept-Language", "")
        )
        self.translator = Translator("zh" if language.lower().startswith("zh") else "en")

    async def form(self) -> dict[str, str]:
        """Returns the posted form. All values are text, because JavaScript rounds long numbers."""
        try:
            form = parse(await self.request.read())
        except ValueError:
            form = None
        if not isinstance(form, dict) or not all(isinstance(v, str) for v in form.values()):
            raise Refusal("invalid", "the form must be a JSON object with text values")
        return {name: text.replace("\r\n", "\n") for name, text in form.items()}

    def page(self, template: str, status: int = 200, /, **context: Any) -> web.Response:
        """Renders a template as the response."""
        html = _TEMPLATES.get_template(f"{template}.html").render(
            context,
            _=self.translator,
            you=getattr(self, "caller", None),
            csrf_token=self.csrf_token,
            section=self.request.path.strip("/"),
            here=self._link_to_this_page,
        )
        return web.Response(text=html, status=status, content_type="text/html")

    def answer(self, message: str = "", status: int = 200, **actions: str | bool) -> web.Response:
        """Returns the response to a form, whose message `console.js` shows.

        `actions` tell the script what else to do: `reload` the page, `go` to a URL, close the form
        as `done`, or ask the user to `confirm`.
        """
        return web.json_response(
            body=encode({"message": legible(message), **actions}), status=status
        )

    def _link_to_this_page(self, **changes: object) -> str:
        """Returns a link to the current page, with some query parameters changed."""
        query: Mapping[str, object] = {**self.query, "live": None, "lang": None, **changes}
        return link(self.request.path.strip("/"), **query)
