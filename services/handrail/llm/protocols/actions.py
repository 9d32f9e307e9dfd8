"""The text form `<|action_start|>name key=value<|action_end|>`."""

import re
from contextlib import suppress
from json import JSONDecoder

from handrail.core.model.events import ModelCall
from handrail.llm.protocols.base import PYTHON_WORDS, ParsedReply, Protocol, before, spaced
from handrail.llm.transcript import CallRecord
from handrail.llm.wire import Constraints
from handrail.util.jinja import defuse
from handrail.util.json import Json, JsonObject, as_text, encode, parse
from handrail.util.text import shorten

START, END = "<|action_start|>", "<|action_end|>"
_FORM = f"{START}tool_name argument=value argument=value{END}"


class Actions(Protocol):
    def guidance(self) -> str:
        lines = [
            f"To call a tool, reply with nothing but:\n{_FORM}",
            "A value may have spaces. Write it as JSON if it is a list, an object, or has an =.",
            "If no tool fits, or you have what you need, answer in plain words instead.",
            super().guidance(),
            "\nTools:",
            *map(spaced, self.setting.tools),
        ]
        return "\n".join(filter(None, lines))

    def constraints(self, may_call: bool) -> Constraints:
        return Constraints(stop=(END,))

    def spell_call(self, outcome: CallRecord) -> str:
        pairs = (f" {name}={_spell(value)}" for name, value in outcome.arguments.items())
        return f"{START}{defuse(outcome.tool + ''.join(pairs))}{END}"

    def visible(self, text: str) -> str:
        return before(START, text)

    def read_text(self, text: str) -> ParsedReply:
        text, found, action = text.partition(START)
        if not found:
            if re.search(r"<\|\w", text):
                return ParsedReply(text, problem=f"a call must read {_FORM}")
            return self.answer(text)
        name, rest = [*action.split(maxsplit=1), "", ""][:2]
        try:
            if name not in self.parameters:  # Without its schema, its arguments cannot be read.
                raise ValueError("that tool is not offered now")
            arguments = _arguments(rest.strip(), self.parameters[name])
        except ValueError as error:
            return ParsedReply("", (ModelCall(name, {}, str(error)),))
        return ParsedReply(text.strip(), (ModelCall(name, arguments),))


def _spell(value: Json) -> str:
    plain = isinstance(value, str) and re.fullmatch(r'[^\s="\'\[{]([^=]*[^\s=])?', value)
    return value if plain else encode(value).decode()


def _arguments(text: str, properties: JsonObject) -> JsonObject:
    arguments: JsonObject = {}
    while text:
        if not (key := re.match(r"([\w.-]+)\s*=", text)):
            raise ValueError("each argument must read name=value")
        name, text = key[1], text[key.end() :]
        if name not in properties or name in arguments:
            raise ValueError(
                f"{name!r} is {'given twice' if name in arguments else 'not an argument'}; "
                "if it is part of a value, put that value in double quotes"
            )
        raw, text = _next_value(text)
        arguments[name] = _typed(raw, properties[name])
    return arguments


def _next_value(text: str) -> tuple[str, str]:
    """A JSON string, list or object runs to its end, and anything else to the next `name=`."""
    skip = 0
    if opening := re.match(r'\s*(?=["\[{])', text):
        with suppress(ValueError, RecursionError):
            skip = JSONDecoder().raw_decode(text, opening.end())[1]
    following = re.compile(r"(?<!\s)\s+(?=[\w.-]+\s*=)").search(text, skip)
    end, start = following.span() if following else (len(text), len(text))
    return text[:end].lstrip(), text[start:]


def _typed(raw: str, schema: Json) -> Json:
    """The schema decides whether `007` is text or a number. Validation follows anyway."""
    try:
        value = parse(PYTHON_WORDS.get(raw, raw))
    except ValueError:
        if raw.startswith('"') or "<|" in raw:  # Its end is not where the model meant it to be.
            raise ValueError(f"cannot tell where this value ends: {shorten(raw, 80)}") from None
        return raw[1:-1] if re.fullmatch(r"'[^']*'", raw) else raw
    if isinstance(value, str) or (value is None and '"null"' in as_text(schema)):
        return value
    return raw if _takes_text(schema) else value


def _takes_text(schema: Json) -> bool:
    match schema:
        case {"type": kind}:
            return "string" in kind
        case {"enum": choices}:
            return all(isinstance(choice, str) for choice in choices)
        case {"anyOf": options}:
            return any(map(_takes_text, options))
    return False
