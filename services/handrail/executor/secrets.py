"""Takes secrets out of whatever a tool gives back, before anything keeps or shortens it."""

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

HIDDEN = "[secret]"

_CREDENTIAL = re.compile(r"(auth|authorization|cookie|key|token|secret|password|signature)$", re.I)
_DESCRIPTIVE = re.compile(r"accept|content-|user-agent|cache-control|prefer|.*version$", re.I)
_LOGIN = re.compile(r"://([^/:@]*:([^/]+))@")
_SECRET_VARIABLE = re.compile(r"(?<!PUBLIC_)(KEY|SECRET|TOKEN|PASSWORD|PASSWD|_PASS)$", re.I)


class Redactor:
    def __init__(self, secrets: Iterable[str]) -> None:
        longest_first = sorted({secret.strip() for secret in secrets} - {""}, key=len, reverse=True)
        patterns = ["".join(map(_spellings, secret)) for secret in longest_first]
        self._pattern = re.compile("|".join(patterns)) if patterns else None
        # Every spelling keeps a secret's letters and digits, so one scan clears most results.
        runs = (re.findall("[A-Za-z0-9]*", secret) for secret in longest_first)
        self._marks = [max(found, key=len).encode() for found in runs]

    def text(self, text: str) -> str:
        return self._pattern.sub(HIDDEN, text) if self._pattern else text

    def json(self, value: Json) -> Json:
        encoded = encode(value) if self._marks else b""
        return self._within(value) if any(mark in encoded for mark in self._marks) else value

    def _within(self, value: Json) -> Json:
        if self._pattern is None or isinstance(value, bool | None):
            return value
        if isinstance(value, dict):
            return {self.text(key): self._within(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._within(item) for item in value]
        if isinstance(value, str):
            return self.text(value)
        return HIDDEN if self._pattern.fullmatch(str(value)) else value


def configured(tools: Iterable[Tool]) -> set[str]:
    """The secrets that are written into tools' definitions."""
    found: set[str] = set()
    for action in (action for tool in tools for action in tool.actions.values()):
        url = action.url or ""
        if action.http:
            found.update(_of_headers(action.http.headers), _named(action.http.query or {}))
        elif action.mcp:
            server = action.mcp.server
            found.update(_of_headers(server.headers), _named(server.env))
            found.update(*map(_of_login, (*server.env.values(), *server.command)))
        found.update(_of_login(url), _named(dict(parse_qsl(url.partition("?")[2]))))
    # Anything shorter would be found by chance in innocent text.
    return {secret for secret in found if len(secret) >= 4 and not PLACEHOLDER.search(secret)}


def of_environment(variables: Mapping[str, str]) -> set[str]:
    """A Python tool may read any of these. A path, a number or a plain word is left alone."""
    found = {value for name, value in variables.items() if _SECRET_VARIABLE.search(name)}
    found.update(*map(_of_login, variables.values()))
    return {
        value
        for value in found
        if len(value) >= (16 if value.isalpha() or value.isdigit() else 8)
        and not value.startswith(("/", "./", "~"))
    }


def _of_headers(headers: Mapping[str, str]) -> Iterator[str]:
    for name, value in headers.items():
        if _CREDENTIAL.search(name):
            scheme, _, token = value.rpartition(" ")
            yield from (value, token, *re.findall(r"=([^;=]{8,})", value))
            if scheme.lower() == "basic":
                with suppress(ValueError):
                    yield b64decode(token).decode().partition(":")[2]
        elif len(value) >= 8 and not _DESCRIPTIVE.match(name):
            yield value


def _named(values: Mapping[str, str]) -> Iterator[str]:
    return (value for name, value in values.items() if _CREDENTIAL.search(name))


def _of_login(url: str) -> Iterator[str]:
    if login := _LOGIN.search(url):
        yield from (
            unquote(login[2]),
            b64encode(unquote(login[1]).encode(errors="replace")).decode(),
        )


def _spellings(char: str) -> str:
    """A pattern for one character, since no two encoders escape quite the same ones."""
    if char.isascii() and char.isalnum():
        return char
    data = char.encode(errors="replace")
    forms = {char, f"\\{char}", repr(data)[2:-1], json.dumps(char)[1:-1], html.escape(char)}
    forms |= {"".join(f"%{byte:02x}" for byte in data), f"\\u{ord(char):04x}"}
    forms |= {"+"} if char == " " else set()
    return f"(?i:{'|'.join(map(re.escape, sorted(forms, key=len, reverse=True)))})"
