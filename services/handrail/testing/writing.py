"""Writes a recorded case as YAML, or appends it to a hand-written file of cases."""

import io
import json
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.emitter import RoundTripEmitter
from ruamel.yaml.error import YAMLError

from handrail.config import ConfigError
from handrail.testing import casefile
from handrail.util.json import JsonObject, encode, parse


class _Emitter(RoundTripEmitter):
    """Quotes every string that is not plain words, and escapes unprintable characters."""

    def choose_scalar_style(self) -> Any:
        is_text = str(self.event.tag).endswith(":str")
        is_plain = not is_text or re.fullmatch(r"\w[\w .@/-]*", self.event.value)
        return super().choose_scalar_style() if is_plain else '"'

    def write_double_quoted(self, text: str, split: bool = True) -> None:
        quoted = json.dumps(text, ensure_ascii=False)
        escaped = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in quoted)
        self.write_indicator(escaped, True)


def as_yaml(case: JsonObject) -> str:
    """Returns the text of a file that holds only this case."""
    return "cases:\n" + _item(case, 2, "\n")


def add(case: JsonObject, path: Path) -> None:
    """Adds a case to a file, leaving the existing text as it is. Raises ConfigError."""
    try:
        is_new = not (path.exists() and path.stat().st_size)
        data = as_yaml(case).encode() if is_new else _extended(path, case)
        # The file is replaced atomically, so that a full disk cannot destroy the earlier cases.
        temporary = path.resolve().with_name(f".{path.name}.new")
        temporary.write_bytes(data)
        temporary.replace(path.resolve())
    except OSError as error:
        raise ConfigError(path, [f"cannot write it: {error.strerror}"]) from None


def _extended(path: Path, case: JsonObject) -> bytes:
    """Returns the file's bytes with the case added, in its encoding, line ends and indentation."""
    if any(other.name == case["name"] for other in casefile.read(path).cases):
        raise ConfigError(path, [f"it has a case {case['name']!r}; choose another --name"])
    encoding = json.detect_encoding(data := path.read_bytes())
    text = data.decode(encoding)
    newline = "\r\n" if "\r\n" in text else "\n"
    text += "" if text.endswith("\n") else newline
    try:
        sections = YAML(typ="safe", pure=True).compose(text.replace("\xa0", " ")).value
    except YAMLError:
        sections = []
    for key, cases in sections:
        if key.value == "cases" and not cases.flow_style:
            first, end = cases.value[0].start_mark.index, cases.end_mark.index
            dash = text.rindex("-", 0, first)
            item = _item(case, dash - text.rfind("\n", 0, dash) - 1, newline)
            return (text[:end] + item + text[end:]).encode(encoding)
    raise ConfigError(path, ["to add to it, write each case under `cases:` after a dash"])


def _item(case: JsonObject, indent: int, newline: str) -> str:
    """Returns the case as an item of a YAML list, whose dash is in column `indent`."""
    yaml = YAML()
    yaml.Emitter = _Emitter
    yaml.default_flow_style = None
    yaml.width = 1 << 30  # Lines are never wrapped.
    yaml.indent(mapping=2, sequence=4, offset=2)
    text = io.StringIO()
    # The case is copied through JSON, because an object that occurs twice would become an alias.
    yaml.dump([parse(encode(case))], text)
    return "".join(" " * indent + line[2:] + newline for line in text.getvalue().splitlines())
