"""Builds the Lua scripts from the files in `store/lua`.

Each file there is the body of one script, and opens with its arguments and replies. Redis has no
`require`, so the files in `store/lua/lib` that a script needs are put in front of its body.
"""

import hashlib
import json
import re
from importlib.resources import files
from typing import TypeAlias

from handrail.store.constants import LUA_CONSTANTS

Argument: TypeAlias = str | bytes | int

_DIRECTORY = files("handrail.store") / "lua"
# The libraries that a script needs besides `atomic` and `prelude`, which every script gets.
_EXTRA_LIBRARIES = {
    "accept": ["erased_ids", "memory_forecast"],
    "claim": ["gates"],
    "commit": ["gates"],
    "erase": ["erased_ids"],
    "explain": ["gates"],
    "finish_call": ["gates"],
    "put_back": ["gates"],
    "sweep": ["gates"],
}
_NAMED_ARGUMENTS = re.compile(r"^local ([\w,\s]+) = named_arguments\(\)", re.MULTILINE)
_CONSTANT = re.compile(rf"\b({'|'.join(LUA_CONSTANTS)})\b")


class Script:
    """Holds the whole source of one script."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.sha = hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()
        statement = _NAMED_ARGUMENTS.search(source)
        self.parameters = re.findall(r"\w+", statement[1]) if statement else []

    def bind(self, **arguments: Argument | None) -> list[Argument]:
        """Returns keyword arguments in the order of the script's `named_arguments()` statement.

        Every parameter must be given. The script sees None and "" as false. Names are matched here,
        because matching them in Lua would cost Redis a few percent more time for each task.
        """
        if len(arguments) != len(self.parameters):
            raise TypeError(f"the script takes {self.parameters}, and not {list(arguments)}")
        return ["" if (value := arguments[name]) is None else value for name in self.parameters]


def _read(path: str) -> str:
    return (_DIRECTORY / f"{path}.lua").read_text(encoding="utf-8")


def _with_constants(source: str) -> str:
    """Replaces each shared constant's name with its value.

    Declaring the constants as Lua locals instead would cost time on every run of a script.
    """
    return _CONSTANT.sub(lambda match: json.dumps(LUA_CONSTANTS[match[0]]), source)


def _build_all() -> dict[str, Script]:
    common = _read("lib/atomic") + _read("lib/prelude")
    scripts = {}
    for file in _DIRECTORY.iterdir():
        if file.name.endswith(".lua"):
            name = file.name.removesuffix(".lua")
            extra = "".join(_read(f"lib/{library}") for library in _EXTRA_LIBRARIES.get(name, ()))
            body = f"return atomically(function()\n{_read(name)}\nend)"
            scripts[name] = Script(_with_constants(common + extra + body))
    return scripts


SCRIPTS = _build_all()
