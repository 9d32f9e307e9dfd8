"""Checks the declared dependencies, the image's subset of them, and the internals that we use."""

import ast
import re
import shlex
import subprocess
import sys
import tomllib
from functools import cache
from importlib.metadata import distribution, packages_distributions, version
from pathlib import Path

import aiohttp
import pytest
from aiohttp.abc import AbstractStreamWriter
from aiohttp.http import StreamWriter
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from pamqp import decode

from handrail.bus.decoding import tolerate_odd_fields
from handrail.dev import model, programs
from handrail.dev.processes import StackError
from handrail.http_client import HttpClient
from handrail.util.errors import IncompatibleLibrary

ROOT = Path(__file__).parents[1]
PYPROJECT = (ROOT / "pyproject.toml").read_text()
CONFIG = tomllib.loads(PYPROJECT)
DECLARED = {Requirement(line).name: line for line in CONFIG["project"]["dependencies"]}
NOT_IN_IMAGE = set(CONFIG["tool"]["handrail"]["not-in-image"])
SHIPPED = [ROOT / path for path in CONFIG["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]]
OWN_PACKAGES = {package.name for package in SHIPPED}


@cache
def third_party_imports():
    """Returns each imported name in full, such as `yarl.URL`, with a file that imports it."""
    found = {}
    for file in (file for package in SHIPPED for file in package.rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                found |= {alias.name: file for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                found |= {f"{node.module}.{alias.name}": file for alias in node.names}
    ignored = OWN_PACKAGES | sys.stdlib_module_names
    return {name: file for name, file in found.items() if name.split(".")[0] not in ignored}


@cache
def imports_from(dependency):
    """Returns the imported names that a distribution provides.

    It compares whole module paths, because several distributions share `opentelemetry`.
    """
    files = [file for file in distribution(dependency).files if file.suffix == ".py"]
    modules = {".".join(file.with_suffix("").parts).removesuffix(".__init__") for file in files}
    return {name for name in third_party_imports() if {name, name.rpartition(".")[0]} & modules}


def comment_above(dependency):
    line = re.escape(f'"{DECLARED[dependency]}",')
    return re.search(rf"^((?: +#.*\n)*) +{line}", PYPROJECT, re.MULTILINE)[1]


def test_every_import_is_declared():
    provided = set().union(*map(imports_from, DECLARED))
    assert {name: f for name, f in third_party_imports().items() if name not in provided} == {}


def test_a_dependency_that_is_not_imported_says_why_it_is_there():
    unused = {name for name in DECLARED if not imports_from(name)}
    assert unused == {name for name in DECLARED if "# Not imported. " in comment_above(name)}


def test_an_upper_bound_names_the_file_that_needs_it():
    bounded = [name for name, line in DECLARED.items() if "<" in line]
    assert [name for name in bounded if ".py" not in comment_above(name)] == []


def test_the_tested_versions_are_within_the_declared_bounds():
    constraints = (ROOT / "constraints.txt").read_text()
    for name, line in DECLARED.items():
        tested = re.findall(rf"^{name}==(\S+)", constraints, re.MULTILINE)
        assert tested and all(number in Requirement(line).specifier for number in tested), line


def image_requirements():
    """Runs the command with which the Dockerfile lists what to install."""
    dockerfile = (ROOT / "infra/Dockerfile").read_text().replace("\\\n", "")
    (code,) = shlex.split(re.search(r'^RUN python -c (".*")', dockerfile, re.MULTILINE)[1])
    listed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    return [Requirement(line) for line in listed.splitlines()]


def installed_with(requirements):
    """Returns the names of the distributions that pip installs for these requirements."""
    seen, pending = set(), list(requirements)
    while pending:
        requirement = pending.pop()
        for extra in ("", *requirement.extras):
            if (key := (canonicalize_name(requirement.name), extra)) not in seen:
                seen.add(key)
                needed = map(Requirement, distribution(requirement.name).requires or ())
                pending += (
                    r for r in needed if not r.marker or r.marker.evaluate({"extra": extra})
                )
    return {name for name, _ in seen}


def test_the_image_leaves_out_exactly_the_listed_dependencies():
    assert DECLARED.keys() - installed_with(image_requirements()) == NOT_IN_IMAGE


IMPORT_ALL_AND_CHECK = """
import importlib, pkgutil, sys
sys.modules.update(dict.fromkeys(sys.argv[1:]))  # Importing any of these now fails.
import handrail, handrail_tools
for package in (handrail, handrail_tools):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
from handrail.cli import main
from handrail_examples.printer import STARTER
main(["check", "--offline", "--config", str(STARTER / "handrail.yaml")])
"""


def test_the_services_and_check_need_only_what_the_image_has():
    in_image = installed_with(image_requirements())
    blocked = {
        module
        for module, providers in packages_distributions().items()
        if module not in OWN_PACKAGES and in_image.isdisjoint(map(canonicalize_name, providers))
    }
    assert {"rattler", "huggingface_hub", "pytest"} <= blocked
    command = [sys.executable, "-B", "-c", IMPORT_ALL_AND_CHECK, *blocked]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_installing_a_server_without_rattler_says_what_is_missing(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "rattler", None)
    with pytest.raises(StackError, match=r"(?s)pip install py-rattler.*Install Redis 8"):
        programs.install(programs.REDIS, tmp_path / "redis")


def test_fetching_the_model_without_the_hubs_client_says_what_is_missing(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(StackError, match=r"(?s)pip install huggingface-hub.*--model scripted"):
        model._download(tmp_path)


def refused(library, internal):
    message = rf"{library} {re.escape(version(library))}: .*{internal}"
    return pytest.raises(IncompatibleLibrary, match=message)


async def test_aiohttp_is_refused_without_its_retry_switch(monkeypatch):
    initialize = aiohttp.ClientSession.__init__

    def without_the_switch(session, **options):
        initialize(session, **options)
        del session._retry_connection

    monkeypatch.setattr(aiohttp.ClientSession, "__init__", without_the_switch)
    with refused("aiohttp", "_retry_connection"):
        HttpClient()


@pytest.mark.parametrize(
    ("method", "classes"),
    [
        ("write_with_length", [aiohttp.BytesPayload, aiohttp.Payload]),
        ("send_headers", [StreamWriter, AbstractStreamWriter]),
    ],
)
async def test_aiohttp_is_refused_without_what_the_last_check_needs(monkeypatch, method, classes):
    for cls in classes:
        monkeypatch.delattr(cls, method)
    with refused("aiohttp", method):
        HttpClient()


@pytest.mark.parametrize("name", ["METHODS", "field_table"])
def test_pamqp_is_refused_without_what_the_decoders_use(monkeypatch, name):
    monkeypatch.delattr(decode, name)
    with refused("pamqp", "could block a queue"):
        tolerate_odd_fields()


@pytest.mark.parametrize(
    ("decoder", "original"),
    [
        ("shortstr", decode.short_str),
        ("timestamp", decode.timestamp),
        ("table", decode.field_table),
    ],
)
def test_pamqp_is_refused_if_it_ignores_a_replaced_decoder(monkeypatch, decoder, original):
    decoders = decode.METHODS | {decoder: original}
    monkeypatch.setattr(decode, "by_type", lambda data, kind: decoders[kind](data))
    with refused("pamqp", f"its {decoder} decoder"):
        tolerate_odd_fields()
