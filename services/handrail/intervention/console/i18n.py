"""Handrail's words in the reader's language, and users' values as text that hides nothing."""

import json
import re
import tomllib
from importlib.resources import files

import msgspec

from handrail.api.describe import Phrase
from handrail.api.responses import RequestView
from handrail.channels.card_content import visible
from handrail.channels.i18n import PHRASES
from handrail.config.channels import Language
from handrail.util.json import Json, encode

CHINESE: dict[str, str] = tomllib.loads(files(__package__).joinpath("zh.toml").read_text("utf-8"))

_DID_IT = re.compile(
    r"Did (the undo of )?(\S+) happen\? To retry is to say that it did not: it is sent again"
    r"(?:, or dropped if the task is stopping)?\.\nIts idempotency key was (\w+)\. (\(.*)",
    re.S,
)


class Translator:
    """Called `_` where it is used. The English phrase is the key of its translation."""

    def __init__(self, language: Language) -> None:
        self.language, self.cards = language, PHRASES[language]

    def __call__(self, phrase: str, /, **values: object) -> str:
        return self.render(Phrase(phrase, **values))

    def render(self, phrase: Phrase | str) -> str:
        """Returns a phrase in the reader's language. A plain string is data, and is unchanged."""
        if isinstance(phrase, str):
            return phrase
        return phrase.render(CHINESE if self.language == "zh" else {})


def asked(request: RequestView, _: Translator) -> str:
    """A request's text. Handrail's own question is stored in English."""
    found = _DID_IT.fullmatch(request.text or "")
    if request.kind != "unknown_outcome" or not found:
        return request.text or ""
    is_undo, tool, key, error = found.groups()
    if is_undo:
        question = _("Did the undo of {tool} happen? If not, it is sent again.", tool=tool)
    else:
        then = _("If not, it is sent again, or dropped if the task is stopping.")
        question = _("Did {tool} happen?", tool=tool) + f" {then}"
    return "\n".join([question, _("Its idempotency key was {key}.", key=key), error])


def legible(text: str) -> str:
    """`visible`, for text with lines and tabs."""
    return "\n".join("\t".join(map(visible, line.split("\t"))) for line in text.split("\n"))


def as_json(value: Json) -> str:
    """Exact, and still JSON, with the characters that would hide or reorder others escaped."""
    text = encode(value).decode()
    if len(text) > 60:
        text = msgspec.json.format(text)
    if legible(text) == text:
        return text
    return "".join(c if legible(c) == c else json.dumps(c)[1:-1] for c in text)
