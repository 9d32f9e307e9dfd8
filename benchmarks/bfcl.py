"""Reads cases of the Berkeley Function Calling Leaderboard, and says whether calls are right."""

import json
import re
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path

FILES = {
    "simple": "BFCL_v4_simple_python.json",
    "multiple": "BFCL_v4_multiple.json",
    "irrelevance": "BFCL_v4_irrelevance.json",
    "parallel": "BFCL_v4_parallel.json",
}
TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}
OPTIONAL = ""  # An argument with this among its allowed values may be left out.

Call = tuple[str, dict]


@dataclass(frozen=True)
class Case:
    id: str
    category: str
    question: str
    tools: list[dict]
    expected: list[Call]  # Each argument has a list of allowed values.

    def is_right(self, calls: list[Call]) -> bool:
        """Says whether these are exactly the expected calls, in any order."""
        return len(calls) == len(self.expected) and any(
            all(map(_call_matches, order, self.expected)) for order in permutations(calls)
        )


def load(directory: Path, category: str, chosen: range) -> list[Case]:
    """Reads a range of one category's cases. Raises OSError or ValueError if it cannot."""
    questions = _lines(directory / FILES[category])
    if chosen.stop > len(questions):
        raise ValueError(f"{category} has {len(questions)} cases, not {chosen.stop}")
    answers = {}
    if category != "irrelevance":
        lines = _lines(directory / "possible_answer" / FILES[category])
        answers = {line["id"]: line["ground_truth"] for line in lines}
    return [
        Case(
            line["id"],
            category,
            line["question"][0][-1]["content"],
            [_tool(function) for function in line["function"]],
            [
                (_name(name), allowed)
                for call in (answers[line["id"]] if answers else ())
                for name, allowed in call.items()
            ],
        )
        for line in questions[chosen.start : chosen.stop]
    ]


def _lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def _name(name: str) -> str:
    return name.replace(".", "_")


def _tool(function: dict) -> dict:
    return function | {
        "name": _name(function["name"]),
        "parameters": _schema(function["parameters"]),
    }


def _schema(described: dict) -> dict:
    """Converts the data set's schema, which uses Python's type names, to JSON Schema."""
    schema = dict(described)
    if "type" in schema:
        schema["type"] = TYPES.get(schema["type"], schema["type"])
    if "items" in schema:
        schema["items"] = _schema(schema["items"])
    if "properties" in schema:
        schema["properties"] = {name: _schema(p) for name, p in schema["properties"].items()}
    return schema


def _call_matches(call: Call, expected: Call) -> bool:
    return call[0] == expected[0] and _matches(call[1], expected[1])


def _matches(value: object, allowed: object) -> bool:
    match value, allowed:
        case dict(), dict():
            return value.keys() <= allowed.keys() and all(
                any(_matches(value[key], choice) for choice in choices)
                if key in value
                else OPTIONAL in choices
                for key, choices in allowed.items()
            )
        case list(), list():
            return len(value) == len(allowed) and all(map(_matches, value, allowed))
        case str(), str():
            return _plain(value) == _plain(allowed)
        case int(), float():
            return not isinstance(value, bool) and value == allowed
    return type(value) is type(allowed) and value == allowed


def _plain(text: str) -> str:
    return re.sub(r"[ ,./\-_*^]", "", text).lower().replace("'", '"')
