"""Writes cases to the files that people keep them in."""

import io
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from handrail.config import ConfigError
from handrail.core.values import JsonObject, encode, parse
from handrail.testing import casefile


def as_yaml(case: JsonObject) -> str:
    return _dumped({"cases": [_unshared(case)]})


def add(case: JsonObject, path: Path) -> None:
    """Append to a file of cases, which keeps its comments. Raises ConfigError."""
    try:
        text = _extended(path, case) if path.exists() and path.stat().st_size else as_yaml(case)
        # In one step, so that a full disk costs none of the earlier cases.
        draft = path.resolve().with_name(f".{path.name}.new")
        draft.write_text(text, encoding="utf-8")
        draft.replace(path.resolve())
    except OSError as error:
        raise ConfigError(path, [f"cannot write it: {error.strerror}"]) from None


def _extended(path: Path, case: JsonObject) -> str:
    if any(other.name == case["name"] for other in casefile.read(path).cases):
        raise ConfigError(path, [f"it has a case {case['name']!r}; choose another --name"])
    try:
        document = _yaml().load(path.read_bytes())
        document["cases"].append(_unshared(case))
    except (YAMLError, LookupError, TypeError, AttributeError):
        advice = "leave out FILE, and paste the case in"
        raise ConfigError(path, [f"it cannot be added to as it is laid out; {advice}"]) from None
    return _dumped(document)


def _unshared(case: JsonObject) -> object:
    """A value that occurs twice would be written as an alias."""
    return parse(encode(case))


def _dumped(document: object) -> str:
    text = io.StringIO()
    _yaml().dump(document, text)
    return text.getvalue()


def _yaml() -> YAML:
    yaml = YAML()
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.preserve_quotes, yaml.width = True, 1 << 20
    return yaml
