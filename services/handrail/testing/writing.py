"""Writes cases to the files that people keep them in."""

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
    """Quotes all but plain words, and spells out what cannot be seen."""

    def choose_scalar_style(self) -> Any:
        is_text = str(self.event.tag).endswith(":str")
        is_plain = not is_text or re.fullmatch(r"\w[\w .@/-]*", self.event.value)
        return super().choose_scalar_style() if is_plain else '"'

    def write_double_quoted(self, text: str, split: bool = True) -> None:
        quoted = json.dumps(text, ensure_ascii=False)
        spelled = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in quoted)
        self.write_indicator(spelled, True)


def as_yaml(case: JsonObject) -> str:
    return "cases:\n" + _item(case, 2, "\n")


def add(case: JsonObject, path: Path) -> None:
    """Append to a file of cases, and change nothing that it has. Raises ConfigError."""
    try:
        is_new = not (path.exists() and path.stat().st_size)
        data = as_yaml(case).encode() if is_new else _extended(path, case)
        # In one step, so that a full disk costs none of the earlier cases.
        draft = path.resolve().with_name(f".{path.name}.new")
        draft.write_bytes(data)
        draft.replace(path.resolve())
    except OSError as error:
        raise ConfigError(path, [f"cannot write it: {error.strerror}"]) from None


def _extended(path: Path, case: JsonObject) -> bytes:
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
    yaml, text = YAML(), io.StringIO()
    yaml.Emitter, yaml.default_flow_style, yaml.width = _Emitter, None, 1 << 30
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.dump([parse(encode(case))], text)  # A value that occurs twice would become an alias.
    return "".join(" " * indent + line[2:] + newline for line in text.getvalue().splitlines())
