"""Translates the console's phrases, and formats users' values so that no character is hidden."""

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

# This matches the English text that is stored with a request about an unknown outcome.
_UNKNOWN_OUTCOME_QUESTION = re.compile(
    r"Did (the undo of )?(\S+) happen\? To retry is to say that it did not: it is sent again"
    r"(?:, or dropped if the task is stopping)?\.\nIts idempotency key was (\w+)\. (\(.*)",
    re.S,
)


class Translator:
    """Translates English phrases into the reader's language. Callers name it `_`, as in gettext."""

    def __init__(self, language: Language) -> None:
        self.language = language
        self.cards = PHRASES[language]  # The phrases that the console shares with chat cards.

    def __call__(self, phrase: str, /, **values: object) -> str:
        return self.render(Phrase(phrase, **values))

    def render(self, phrase: Phrase | str) -> str:
        """Returns a phrase in the reader's language. A plain string is data, and is unchanged."""
        if isinstance(phrase, str):
            return phrase
        return phrase.render(CHINESE if self.language == "zh" else {})


def request_text(request: RequestView, _: Translator) -> str:
    """Returns a request's text. Handrail's own question about an unknown outcome is translated."""
    found = _UNKNOWN_OUTCOME_QUESTION.fullmatch(request.text or "")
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
    """Escapes invisible and direction-changing characters, but keeps line breaks and tabs."""
    return "\n".join("\t".join(map(visible, line.split("\t"))) for line in text.split("\n"))


def as_json(value: Json) -> str:
    """Returns the value as exact JSON, with invisible and direction-changing characters escaped."""
    text = encode(value).decode()
    if len(text) > 60:
        text = msgspec.json.format(text)
    if legible(text) == text:
        return text
    return "".join(c if legible(c) == c else json.dumps(c)[1:-1] for c in text)
