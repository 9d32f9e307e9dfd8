"""Finds the JSON in a model's text, and repairs it where that needs no guessing."""

import json
import re
from contextlib import suppress
from itertools import accumulate

from json_repair import repair_json

from handrail.util.json import Json, parse_unambiguous

PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
_MAX_REPAIR_CHARS = 4000
_DEPTH_CHANGE = {"{": 1, "[": 1, "}": -1, "]": -1}
_FENCE = re.compile(r"^```\w*\r?$", re.MULTILINE)
_FENCED = re.compile(r"```\w*\s(.*)```", re.DOTALL)
_MORE_JSON = re.compile(r"""[{\[]|\A\s*+,?\s*+["'][^"']*+["']\s*+:|\A\s*+,\s*+(?:["']|\Z)""")
_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|[^\s,:{}\[\]"']+|[^\s,]""")


def extract_json(text: str) -> Json:
    """Returns the JSON in a text, ignoring code fences and prose around it.

    Returns None if there is no JSON, or if it is unfinished.
    """
    with suppress(ValueError):
        return parse_unambiguous(text)
    if len(fenced := _FENCE.split(text)) == 3:
        with suppress(ValueError):
            return parse_unambiguous(fenced[1])
    starts = [index for bracket in "{[" if (index := text.find(bracket)) >= 0]
    end = max(text.rfind("}"), text.rfind("]")) + 1
    # If more JSON follows the last bracket, then the JSON was cut off or closed too early.
    if not starts or _MORE_JSON.search(text[end:]):
        return None
    return parse_leniently(text[min(starts) : end])


def parse_leniently(text: str) -> Json:
    """Parses a text that is nothing but JSON, possibly fenced. Returns None if it is not.

    Wrong quotes and commas are repaired.
    """
    text = text.strip()
    if fenced := _FENCED.fullmatch(text):
        text = fenced[1].strip()
    with suppress(ValueError):
        return parse_unambiguous(text)
    may_repair = (
        text.startswith(("{", "[")) and len(text) <= _MAX_REPAIR_CHARS and _is_balanced(text)
    )
    return _repair(text) if may_repair else None


def _is_balanced(fragment: str) -> bool:
    """Returns True if the fragment's first bracket is closed by its last token.

    Only such a fragment is worth repairing. With any other, a repair can take seconds, and fails.
    """
    *inner, last = accumulate(_DEPTH_CHANGE.get(token, 0) for token in _TOKEN.findall(fragment))
    return last == 0 and all(inner)


def _repair(fragment: str) -> Json:
    """Parses the fragment after repairing its quotes and commas. Returns None if that fails."""
    with suppress(ValueError, RecursionError):
        repaired = repair_json(fragment, ensure_ascii=False)
        # A repair must not complete, add, join or drop any value.
        if _significant_tokens(repaired) == _significant_tokens(fragment):
            return parse_unambiguous(repaired)
    return None


def _significant_tokens(text: str) -> list[object]:
    """Returns the text's strings, numbers and brackets, regardless of how they are written."""
    tokens: list[object] = []
    for token in _TOKEN.findall(text):
        quoted = len(token) > 1 and token[0] in "\"'"
        try:
            tokens.append(json.loads(PYTHON_LITERALS.get(token, token), strict=False))
        except ValueError:
            tokens.append(token[1:-1].replace("\\'", "'") if quoted else token)
    return tokens
