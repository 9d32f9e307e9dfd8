"""Fills `{argument}`, `{settings.name}` and `{secrets.name}`, each escaped for its place.

Filling is one pass, so a value that itself looks like a placeholder stays text.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import quote

from handrail.sdk.context import ToolError
from handrail.sdk.fields import require_http_url
from handrail.util.json import Json, JsonObject, as_text

PLACEHOLDER = re.compile(r"\{(\w+(?:\.[\w-]+)*)\}")
ABSENT = object()  # The value of a placeholder whose argument was left out.

_ORIGIN = re.compile(r"(?:\w+://)?[^/?#]*")
_PRINTABLE = "".join(map(chr, range(32, 127)))


def names_in(template: Json) -> set[str]:
    """Returns the names of the placeholders in a template, at any depth."""
    if isinstance(template, Mapping):
        template = list(template.values())
    if isinstance(template, list):
        return set().union(*map(names_in, template))
    return set(PLACEHOLDER.findall(template)) if isinstance(template, str) else set()


def is_tenant_value(name: str) -> bool:
    """Returns True if a placeholder names one of the tenant's settings or secrets."""
    return name.startswith(("settings.", "secrets."))


def origin(url: str) -> str:
    """Returns the part of a URL before its path."""
    return str(_ORIGIN.findall(url)[0])


def require_url_template(url: str) -> str:
    """Returns the template, or raises ValueError if it is invalid or an argument fills its host."""
    if not all(map(is_tenant_value, names_in(origin(url)))):
        raise ValueError("a URL's host cannot be filled from an argument")
    # Check the URL with dummy values: a base URL for a placeholder at the start, and "1", which is
    # valid even as a port, for any other.
    require_http_url(PLACEHOLDER.sub(lambda m: "1" if m.start() else "http://host", url))
    return url


@dataclass(frozen=True, slots=True, repr=False)
class Filler:
    """Fills the placeholders of one call.

    A missing or unusable value raises ToolError. That error promises that the tool did nothing,
    which holds because nothing has been sent yet.
    """

    arguments: JsonObject
    settings: Mapping[str, str]
    secrets: Mapping[str, str]

    def value(self, name: str) -> Json:
        """Returns a placeholder's value, or ABSENT. Raises ToolError for a missing tenant value."""
        if is_tenant_value(name):
            kind, _, key = name.partition(".")
            if not (given := getattr(self, kind).get(key)):
                raise ToolError(f"this tenant has no {name}")
            return given
        found: Json = self.arguments
        for part in name.split("."):
            found = found.get(part, ABSENT) if isinstance(found, dict) else ABSENT
        return found

    def url(self, template: str) -> str:
        """Returns the URL with its placeholders filled in, percent-encoded except in the host."""
        server = origin(template)

        def escaped(match: re.Match[str]) -> str:
            value = self.value(match[1])
            # A placeholder in the host is always a tenant's own value, which is trusted.
            if server.rfind("@") < match.start() < len(server):
                return str(value).rstrip("/") if match.end() < len(template) else str(value)
            if value in (ABSENT, None, "", ".", ".."):
                described = "left out" if value is ABSENT else repr(as_text(value))
                raise ToolError(f"{match[1]} cannot be {described}")
            return quote(as_text(value), safe="")

        return PLACEHOLDER.sub(escaped, template)

    def texts(self, templates: Mapping[str, str]) -> dict[str, str]:
        """Fills each template, and omits any that uses an absent or null argument."""
        return {
            name: PLACEHOLDER.sub(lambda match: as_text(self.value(match[1])), template)
            for name, template in templates.items()
            if all(self.value(used) not in (ABSENT, None) for used in names_in(template))
        }

    def headers(self, templates: Mapping[str, str]) -> dict[str, str]:
        return {name: quote(text, _PRINTABLE) for name, text in self.texts(templates).items()}

    def json(self, template: Json) -> Json:
        """Fills a JSON template, and omits each entry whose argument was left out.

        A string that is only a placeholder, such as `"{count}"`, becomes the value with its type.
        """
        if isinstance(template, Mapping):
            filled = {key: self.json(item) for key, item in template.items()}
            return {key: item for key, item in filled.items() if item is not ABSENT}
        if isinstance(template, list):
            return [item for item in map(self.json, template) if item is not ABSENT]
        if not isinstance(template, str):
            return template
        if whole := PLACEHOLDER.fullmatch(template):
            return self.value(whole[1])
        return self.texts({"": template}).get("", ABSENT)
