"""Reads the YAML and JSON files that people write, however their editors saved them."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from ruamel.yaml import YAML, MappingNode, Node, ScalarNode
from ruamel.yaml.constructor import ConstructorError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from handrail.util.errors import describe_errors
from handrail.util.json import MAX_DEPTH, Json, parse

T = TypeVar("T")

MAX_FILE_BYTES = 32 << 20
MAX_ALIASED_CHARS = 4 << 20  # The most that expanding YAML aliases may add to a document.

_NODE_OVERHEAD_CHARS = 8  # The size that a node counts for, in addition to its text.
_TAG_PREFIX = "tag:yaml.org,2002:"
_TOO_DEEP = f"more than {MAX_DEPTH} levels of nesting"
# Matches indentation and the spaces around punctuation. Text pasted from a web page has
# non-breaking spaces there. They are replaced, because YAML would take them for parts of names.
_LAYOUT_SPACES = re.compile(
    r"(?m)(?:^|(?<=[:,\[{-]))[ \xa0]+|(?<![ \xa0])[ \xa0]++(?=[#\]}\r\"']|$)"
)
# The usual causes of syntax errors. Each pattern is tried on the error's line and the line before.
_SYNTAX_HINTS = {
    r"\t": "indent with spaces, not tabs",
    r"\u3000": "there is a full-width space; type a plain one",
    r"(?m)^ *\w+：": "there is a full-width colon; type a plain one",
    r"[\[{].{0,500}\$\{": 'inside [] and {}, write "${NAME}" in quotes',
    r"(?m)^ *\w+:[^\s]": "a colon needs a space after it",
}


class ConfigError(Exception):
    """Lists the problems in a configuration, one on each line."""

    def __init__(self, source: object, problems: Sequence[str]) -> None:
        super().__init__("\n".join(f"{source}: {problem}" for problem in problems))
        self.problems = list(problems)


@dataclass(frozen=True)
class Number:
    """Holds a YAML number with its spelling, so that a model called 3.10 does not become 3.1."""

    text: str
    value: float

    def __str__(self) -> str:
        return self.text


def read_yaml(path: Path, hint: str) -> Any:
    """Reads a YAML file, with each number as a `Number`. Raises ConfigError.

    `hint` is appended to the message about a missing or empty file.
    """
    return _read(path, hint, _load)


def read_data(path: Path, hint: str) -> Json:
    """Reads a JSON or YAML file as plain data. Raises ConfigError."""
    is_json = path.suffix.lower() == ".json"
    return _read(path, hint, (lambda data: parse(_decode(data))) if is_json else parse_yaml)


def parse_yaml(data: bytes) -> Json:
    """Parses YAML into plain data. Raises ValueError."""
    return plain(_load(data))


def plain(node: Any) -> Json:
    """Returns a document with each `Number` replaced by its value, and with strings as keys."""
    if isinstance(node, dict):
        return {str(key): plain(value) for key, value in node.items()}
    if isinstance(node, list):
        return [plain(item) for item in node]
    return node.value if isinstance(node, Number) else node


def validated(path: Path, definition: type[T], data: Any) -> T:
    """Returns the data as an instance of `definition`. Raises ConfigError."""
    try:
        return TypeAdapter(definition).validate_python(data)
    except ValidationError as error:
        problems = [
            re.sub(r"dictionary or an instance of \w+", "mapping", f)
            for f in describe_errors(error)
        ]
        raise ConfigError(path, problems) from None


def _read(path: Path, hint: str, load: Callable[[bytes], Any]) -> Any:
    try:
        with path.open("rb") as file:
            document = load(file.read(MAX_FILE_BYTES + 1))
    except OSError as error:
        raise ConfigError(path, [f"{error.strerror}; {hint}"]) from None
    except ValueError as error:
        raise ConfigError(path, [str(error)]) from None
    if document is None:
        raise ConfigError(path, [f"it is empty; {hint}"])
    return document


def _decode(data: bytes) -> str:
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"a file may have at most {MAX_FILE_BYTES >> 20} MiB")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line}: not UTF-8 or UTF-16; save it as UTF-8") from None
    return _LAYOUT_SPACES.sub(lambda run: " " * len(run[0]), text) if "\xa0" in text else text


def _load(data: bytes) -> Any:
    text = _decode(data)
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        return yaml.load(text)
    except MarkedYAMLError as error:
        raise ValueError(_describe_syntax_error(error, text)) from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except (YAMLError, ValueError, LookupError, OverflowError, AssertionError) as error:
        raise ValueError(f"not YAML: {' '.join(str(error).split())}") from None


def _describe_syntax_error(error: MarkedYAMLError, text: str) -> str:
    """Returns a message with a line number and a hint.

    `str(error)` is not used, because it quotes the line, which may hold a secret.
    """
    line = error.problem_mark.line
    problem = str(error.problem).partition(" with value")[0]
    if re.search(r"\b(alias|tag)\b", problem):
        problem = "a value that starts with * or ! needs quotes, unless it names an anchor"
    nearby = "\n".join(text.splitlines()[max(line - 1, 0) : line + 1])[:2000]
    hint = next(
        (f"; {hint}" for pattern, hint in _SYNTAX_HINTS.items() if re.search(pattern, nearby)), ""
    )
    return f"line {line + 1}: {problem}{hint}"


class _Constructor(SafeConstructor):
    """Builds only values that JSON can hold, and keeps the spelling of numbers and dates."""

    def construct_document(self, node: Node) -> Any:
        _SizeCheck().measure(node, 0)
        return super().construct_document(node)

    def number(self, node: ScalarNode) -> Number | str:
        try:
            value = SafeConstructor.yaml_constructors[node.tag](self, node)
        except (ValueError, IndexError):  # Such as `0x_`, or thousands of digits.
            return str(node.value)
        return Number(node.value, value) if abs(value) < 1e308 else str(node.value)

    def text(self, node: ScalarNode) -> str:
        """Returns a string with its surrogate pairs joined, since JSON escapes emoji as pairs."""
        text: str = self.construct_scalar(node)
        return text.encode("utf-16", "surrogatepass").decode("utf-16")


for _kind in ("int", "float"):
    _Constructor.add_constructor(_TAG_PREFIX + _kind, _Constructor.number)
for _kind in ("str", "timestamp", "value"):
    _Constructor.add_constructor(_TAG_PREFIX + _kind, _Constructor.text)
for _kind in ("binary", "set", "omap", "pairs"):
    _Constructor.add_constructor(_TAG_PREFIX + _kind, _Constructor.construct_undefined)


class _SizeCheck:
    """Measures a document before it is built, since a few YAML aliases can expand to gigabytes."""

    def __init__(self) -> None:
        self._measured: dict[int, tuple[int, int]] = {}
        self._aliased_chars = 0

    def measure(self, node: Node, level: int) -> tuple[int, int]:
        """Returns a node's size and depth with every alias expanded. Raises if over a limit."""
        if known := self._measured.get(id(node)):
            self._aliased_chars += known[0]
        elif isinstance(node, ScalarNode):
            known = _NODE_OVERHEAD_CHARS + len(node.value), 0
        elif level < MAX_DEPTH:
            parts = [self.measure(part, level + 1) for part in _children(node)] or [(0, 0)]
            known = (
                _NODE_OVERHEAD_CHARS + sum(size for size, _ in parts),
                1 + max(depth for _, depth in parts),
            )
        if not known or level + known[1] > MAX_DEPTH:
            raise _error_at(node, f"{_TOO_DEEP}, or an anchor that holds itself")
        if self._aliased_chars > MAX_ALIASED_CHARS:
            raise _error_at(node, f"aliases may add at most {MAX_ALIASED_CHARS >> 20} MiB")
        self._measured[id(node)] = known
        return known


def _children(node: Node) -> list[Node]:
    if not isinstance(node, MappingNode):
        return list(node.value)
    for key, _ in node.value:
        if not isinstance(key, ScalarNode):
            raise _error_at(key, "a value that starts with {{ or [ needs quotes")
    return [part for pair in node.value for part in pair]


def _error_at(node: Node, problem: str) -> ConstructorError:
    return ConstructorError(problem=problem, problem_mark=node.start_mark)
