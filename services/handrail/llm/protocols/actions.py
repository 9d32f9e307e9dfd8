"""Implements the `actions` protocol: a call is `<|action_start|>name key=value<|action_end|>`."""

import re
from contextlib import suppress
from json import JSONDecoder

from handrail.core.model.events import ModelCall
from handrail.llm.json_recovery import PYTHON_LITERALS
from handrail.llm.protocols.base import ParsedReply, ToolProtocol, spaced_json, text_before
from handrail.llm.transcript import CallRecord
from handrail.llm.wire import Constraints
from handrail.util.jinja import escape_tokens
from handrail.util.json import Json, JsonObject, as_text, encode, parse
from handrail.util.text import shorten

START, END = "<|action_start|>", "<|action_end|>"
_CALL_FORMAT = f"{START}tool_name argument=value argument=value{END}"


class Actions(ToolProtocol):
    def guidance(self) -> str:
        lines = [
            f"To call a tool, reply with nothing but:\n{_CALL_FORMAT}",
            "A value may have spaces. Write it as JSON if it is a list, an object, or has an =.",
            "If no tool fits, or you have what you need, answer in plain words instead.",
            super().guidance(),
            "\nTools:",
            *map(spaced_json, self.options.tools),
        ]
        return "\n".join(filter(None, lines))

    def constraints(self, may_call: bool) -> Constraints:
        return Constraints(stop=(END,))

    def format_call(self, record: CallRecord) -> str:
        pairs = (f" {name}={_format_value(value)}" for name, value in record.arguments.items())
        return f"{START}{escape_tokens(record.tool + ''.join(pairs))}{END}"

    def visible(self, text: str) -> str:
        return text_before(START, text)

    def read_text(self, text: str) -> ParsedReply:
        text, found, action = text.partition(START)
        if not found:
            if re.search(r"<\|\w", text):
                return ParsedReply(text, problem=f"a call must read {_CALL_FORMAT}")
            return self.read_answer(text)
        name, rest = [*action.split(maxsplit=1), "", ""][:2]
        try:
            if name not in self.parameters:  # The arguments cannot be parsed without a schema.
                raise ValueError("that tool is not offered now")
            arguments = _parse_arguments(rest.strip(), self.parameters[name])
        except ValueError as error:
            return ParsedReply("", (ModelCall(name, {}, str(error)),))
        return ParsedReply(text.strip(), (ModelCall(name, arguments),))


def _format_value(value: Json) -> str:
    """Returns an argument's value as bare text if that is unambiguous, and otherwise as JSON."""
    plain = isinstance(value, str) and re.fullmatch(r'[^\s="\'\[{]([^=]*[^\s=])?', value)
    return value if plain else encode(value).decode()


def _parse_arguments(text: str, properties: JsonObject) -> JsonObject:
    """Parses `name=value` pairs. Raises ValueError with a message for the model."""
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
        raw, text = _split_value(text)
        arguments[name] = _convert_value(raw, properties[name])
    return arguments


def _split_value(text: str) -> tuple[str, str]:
    """Splits the text into its first value and the rest.

    The value ends before the next `name=` that is not inside a JSON string, list or object.
    """
    skip = 0
    if opening := re.match(r'\s*(?=["\[{])', text):
        with suppress(ValueError, RecursionError):
            skip = JSONDecoder().raw_decode(text, opening.end())[1]
    following = re.compile(r"(?<!\s)\s+(?=[\w.-]+\s*=)").search(text, skip)
    end, start = following.span() if following else (len(text), len(text))
    return text[:end].lstrip(), text[start:]


def _convert_value(raw: str, schema: Json) -> Json:
    """Converts a value to the type that its schema asks for, so `12` may be text or a number.

    The result is not validated here.
    """
    try:
        value = parse(PYTHON_LITERALS.get(raw, raw))
    except ValueError:
        if raw.startswith('"') or "<|" in raw:  # A quote or a marker was not closed properly.
            raise ValueError(f"cannot tell where this value ends: {shorten(raw, 80)}") from None
        return raw[1:-1] if re.fullmatch(r"'[^']*'", raw) else raw
    if isinstance(value, str) or (value is None and '"null"' in as_text(schema)):
        return value
    return raw if _accepts_string(schema) else value


def _accepts_string(schema: Json) -> bool:
    match schema:
        case {"type": kind}:
            return "string" in kind
        case {"enum": choices}:
            return all(isinstance(choice, str) for choice in choices)
        case {"anyOf": options}:
            return any(map(_accepts_string, options))
    return False
