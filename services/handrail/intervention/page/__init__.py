"""The page that cards link to. It is the same for everyone, and asks for a key before all else.

The key travels in a header and there is no cookie, so no other site can act through the page.
"""

from importlib.resources import files

from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from handrail.channels.face import visible
from handrail.channels.phrases import PHRASES
from handrail.core.values import JsonObject, encode
from handrail.core.view import view
from handrail.runtime.commits import OpenTask
from handrail.runtime.node import Node
from handrail.runtime.web import caller_of
from handrail.store import ref_of

_FILES = {
    "/request": ("request.html", "text/html"),
    "/request.js": ("request.js", "text/javascript"),
    "/request.css": ("request.css", "text/css"),
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def link_to(public_url: str, task_id: str, request_id: str, language: str) -> str:
    return str((URL(public_url) / "request").with_query(task=task_id, id=request_id, lang=language))


def routes(node: Node) -> list[web.RouteDef]:
    async def content(request: web.Request) -> web.Response:
        caller = caller_of(node, request).require("intervene").require("read")
        task = await OpenTask.read(node, ref_of(caller.tenant, request.query.get("task", "")))
        shown = {"you": caller.name, "request": _shown(task, request.query.get("lang"))}
        return web.json_response(body=encode(shown), headers=_HEADERS)

    static = (web.get(path, _file(*file)) for path, file in _FILES.items())
    return [*static, web.get("/request.json", content)]


def _file(name: str, content_type: str) -> Handler:
    text = files(__name__).joinpath(name).read_text("utf-8")

    async def serve(_: web.Request) -> web.Response:
        return web.Response(text=text, content_type=content_type, headers=_HEADERS)

    return serve


def _shown(task: OpenTask, language: str | None) -> JsonObject | None:
    if (asked := task.state.request) is None:
        return None
    phrases = PHRASES["zh" if language == "zh" else "en"]
    (request,) = view(task.state, "waiting").requests
    labels = {**phrases.buttons, **asked.buttons}
    return request.model_dump(mode="json", include={"kind", "expires_at", "required"}) | {
        "id": asked.id,
        "heading": phrases.headings[request.kind],
        "title": visible(request.tool or request.step),
        "text": "\n".join(map(visible, (request.text or "").splitlines())),
        # Values are spelled here, because a browser would round a long number.
        "arguments": [
            {"name": name, "label": visible(name), "json": visible(encode(value).decode())}
            for name, value in (request.arguments or {}).items()
        ],
        "approvers": request.approvers,
        "approved_by": request.approved_by,
        "decisions": {decision: labels.get(decision) for decision in request.decisions},
    }
