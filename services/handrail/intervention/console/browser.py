"""One request from a browser: who sent it, in which language, and how it is answered."""

from collections.abc import Mapping
from typing import Any

from aiohttp import web
from jinja2 import Environment, PackageLoader, StrictUndefined

from handrail.api.describe import duration, number
from handrail.api.messages import Refusal
from handrail.engine.auth import Caller
from handrail.engine.context import AppContext
from handrail.intervention.console.i18n import Translator, as_json, asked, legible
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
    # Whatever a template prints, no character of it can hide or reorder its neighbours.
    finalize=lambda value: legible(value) if type(value) is str else value,
)
_TEMPLATES.globals.update(link=link, asked=asked)
_TEMPLATES.filters.update(
    json=as_json, duration=duration, number=number, shorten=shorten, moment=to_datetime
)


class Browser:
    caller: Caller  # Once it is known to be signed in.

    def __init__(self, app: AppContext, request: web.Request) -> None:
        self.app, self.request, self.query = app, request, request.query
        # Browsers do not keep cookies apart by port, and one machine may run several fleets.
        self.cookie = f"handrail-{digest(app.settings.namespace, app.settings.dev_key)[:8]}"
        token = request.cookies.get(self.cookie, "")
        self.token = token if token.isascii() else ""
        self.csrf_token = digest("csrf", self.token)
        wanted = (
            self.query.get("lang")
            or request.cookies.get(LANGUAGE_COOKIE)
            or request.headers.get("Accept-Language", "")
        )
        self.words = Translator("zh" if wanted.lower().startswith("zh") else "en")

    async def form(self) -> dict[str, str]:
        """Every value arrives as text, so no browser has rounded a long number."""
        try:
            form = parse(await self.request.read())
        except ValueError:
            form = None
        if not isinstance(form, dict) or not all(isinstance(v, str) for v in form.values()):
            raise Refusal("invalid", "a form is a JSON object of text")
        return {name: text.replace("\r\n", "\n") for name, text in form.items()}

    def page(self, template: str, status: int = 200, /, **context: Any) -> web.Response:
        html = _TEMPLATES.get_template(f"{template}.html").render(
            context,
            _=self.words,
            you=getattr(self, "caller", None),
            csrf_token=self.csrf_token,
            section=self.request.path.strip("/"),
            here=self._here,
        )
        return web.Response(text=html, status=status, content_type="text/html")

    def answer(self, message: str = "", status: int = 200, **more: str | bool) -> web.Response:
        """To a form. `console.js` shows the message, and knows what `more` may ask of it."""
        return web.json_response(body=encode({"message": legible(message), **more}), status=status)

    def _here(self, **changes: object) -> str:
        query: Mapping[str, object] = {**self.query, "live": None, "lang": None, **changes}
        return link(self.request.path.strip("/"), **query)
