"""Removes secrets from a tool's results and errors, before they are stored or shortened."""

import html
import json
import re
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from urllib.parse import parse_qsl, unquote

from handrail.sdk import Tool
from handrail.sdk.placeholders import PLACEHOLDER
from handrail.util.json import Json, encode

REDACTED = "[secret]"

_CREDENTIAL = re.compile(r"(auth|authorization|cookie|key|token|secret|password|signature)$", re.I)
_DESCRIPTIVE = re.compile(r"accept|content-|user-agent|cache-control|prefer|.*version$", re.I)
_LOGIN = re.compile(r"://([^/:@]*:([^/]+))@")
_SECRET_VARIABLE = re.compile(r"(?<!PUBLIC_)(KEY|SECRET|TOKEN|PASSWORD|PASSWD|_PASS)$", re.I)


class Redactor:
    """Replaces known secrets with `[secret]`, even if they are escaped for JSON, URLs or HTML."""

    def __init__(self, secrets: Iterable[str]) -> None:
        longest_first = sorted({secret.strip() for secret in secrets} - {""}, key=len, reverse=True)
        patterns = ["".join(map(_character_pattern, secret)) for secret in longest_first]
        self._pattern = re.compile("|".join(patterns)) if patterns else None
        # Escaping leaves letters and digits alone. So a result can hold a secret only if it holds
        # the secret's longest run of letters and digits. `json` searches for those runs first,
        # which is quick and rules out most results.
        runs = (re.findall("[A-Za-z0-9]*", secret) for secret in longest_first)
        self._fragments = [max(found, key=len).encode() for found in runs]

    def text(self, text: str) -> str:
        return self._pattern.sub(REDACTED, text) if self._pattern else text

    def json(self, value: Json) -> Json:
        encoded = encode(value) if self._fragments else b""
        return (
            self._redact(value)
            if any(fragment in encoded for fragment in self._fragments)
            else value
        )

    def _redact(self, value: Json) -> Json:
        if self._pattern is None or isinstance(value, bool | None):
            return value
        if isinstance(value, dict):
            return {self.text(key): self._redact(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._redact(item) for item in value]
        if isinstance(value, str):
            return self.text(value)
        return REDACTED if self._pattern.fullmatch(str(value)) else value


def in_tools(tools: Iterable[Tool]) -> set[str]:
    """Returns the secrets that are written into the tools' definitions."""
    found: set[str] = set()
    for action in (action for tool in tools for action in tool.actions.values()):
        url = action.url or ""
        if action.http:
            found.update(_in_headers(action.http.headers), _credentials(action.http.query or {}))
        elif action.mcp:
            server = action.mcp.server
            found.update(_in_headers(server.headers), _credentials(server.env))
            found.update(*map(_in_login, (*server.env.values(), *server.command)))
        found.update(_in_login(url), _credentials(dict(parse_qsl(url.partition("?")[2]))))
    # A secret of fewer than four characters would be found by chance in innocent text.
    return {secret for secret in found if len(secret) >= 4 and not PLACEHOLDER.search(secret)}


def in_environment(variables: Mapping[str, str]) -> set[str]:
    """Returns the values of variables that look like secrets, which a Python tool could read.

    Paths, short numbers and short words are left out, because they occur in innocent text.
    """
    found = {value for name, value in variables.items() if _SECRET_VARIABLE.search(name)}
    found.update(*map(_in_login, variables.values()))
    return {
        value
        for value in found
        if len(value) >= (16 if value.isalpha() or value.isdigit() else 8)
        and not value.startswith(("/", "./", "~"))
    }


def _in_headers(headers: Mapping[str, str]) -> Iterator[str]:
    """Yields each credential and its parts, and the long values of unfamiliar headers."""
    for name, value in headers.items():
        if _CREDENTIAL.search(name):
            scheme, _, token = value.rpartition(" ")
            yield from (value, token, *re.findall(r"=([^;=]{8,})", value))
            if scheme.lower() == "basic":
                with suppress(ValueError):
                    yield b64decode(token).decode().partition(":")[2]
        elif len(value) >= 8 and not _DESCRIPTIVE.match(name):
            yield value


def _credentials(values: Mapping[str, str]) -> Iterator[str]:
    return (value for name, value in values.items() if _CREDENTIAL.search(name))


def _in_login(url: str) -> Iterator[str]:
    """Yields the password of a `user:password@` URL, and the login as Basic auth encodes it."""
    if login := _LOGIN.search(url):
        yield from (
            unquote(login[2]),
            b64encode(unquote(login[1]).encode(errors="replace")).decode(),
        )


def _character_pattern(char: str) -> str:
    """Returns a pattern that matches one character, either plain or escaped in any common way.

    Patterns are made for each character, because encoders differ in which characters they escape.
    """
    if char.isascii() and char.isalnum():
        return char
    data = char.encode(errors="replace")
    forms = {char, f"\\{char}", repr(data)[2:-1], json.dumps(char)[1:-1], html.escape(char)}
    forms |= {"".join(f"%{byte:02x}" for byte in data), f"\\u{ord(char):04x}"}
    forms |= {"+"} if char == " " else set()
    return f"(?i:{'|'.join(map(re.escape, sorted(forms, key=len, reverse=True)))})"
