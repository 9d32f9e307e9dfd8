"""Checks the manual's links, its examples and the generated contracts against the product."""

import asyncio
import base64
import json
import re
import sys
import uuid
from dataclasses import fields

import jsonschema
import pytest
from ruamel.yaml import YAML

from handrail.api import messages
from handrail.config import load
from handrail.sdk import Tool
from support import manual
from support.manual import ROOT
from support.rig import KEYS
from support.world import calls, says

SOURCE = ROOT / "services/handrail"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BASE = {"models": {"default": {"kind": "openai", "url": "http://127.0.0.1:1/v1"}}}
SHOP_API = """
openapi: 3.1.0
paths:
  /order: {get: {operationId: getOrder}}
  /refunds: {post: {}}
"""


def blocks(page, info):
    return [block for found, block in manual.blocks(page.read_text()) if found == info]


def each(info):
    return [
        pytest.param(block, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, block in enumerate(blocks(page, info))
    ]


def example_value(name):
    if "AES" in name:
        return "A" * 43
    if re.search("(HOOK|BOT|RESULTS?)_SECRET", name):
        return "whsec_" + base64.b64encode(bytes(24)).decode()
    return "http://127.0.0.1:1" if name.endswith("URL") else f"{name.lower()}-0123456789"


def load_over_base(directory, sections):
    merged = BASE | sections | {"models": BASE["models"] | sections.get("models", {})}
    (directory / "handrail.yaml").write_text(json.dumps({"tenants": {"acme": {}}} | merged))
    return load(directory / "handrail.yaml")


@pytest.mark.parametrize("block", each("yaml"))
def test_yaml_loads(block, tmp_path, monkeypatch):
    for name in re.findall(r"\$\{(\w+)", block):
        monkeypatch.setenv(name, example_value(name))
    sections = YAML(typ="safe").load(block)
    (tmp_path / "shop.openapi.yaml").write_text(SHOP_API)
    for server in sections.get("mcp", {}).values():  # In place of `handrail mcp pull`.
        for tool in server["tools"].values():
            tool["parameters"] = {"type": "object"}
    project = load_over_base(tmp_path, sections)
    assert sections.get("agents", {}).keys() <= project.programs.keys()
    assert sections.get("tools", {}).keys() <= project.tools.keys()


@pytest.mark.parametrize("block", each("python"))
def test_python_loads(block, tmp_path):
    name = f"manual_{uuid.uuid4().hex}"
    (tmp_path / f"{name}.py").write_text(block)
    project = load_over_base(tmp_path, {"imports": [name]})
    assert project.tools or project.programs or "class " in block


@pytest.mark.parametrize("model", ["TaskMessage", "Intervention", "Verdict"])
def test_messages_are_valid(model):
    examples = [block for page in PAGES for block in blocks(page, f"json {model}")]
    assert examples
    for block in examples:
        assert getattr(messages, model).model_validate_json(block).model_fields_set


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(errors="replace")
    ):
        text = (page.parent / path if path else page).read_text(errors="replace")
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        anchors = [
            re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
        ]
        assert not anchor or anchor in anchors, f"{path}#{anchor}"


def test_the_manual_names_every_option_of_a_tool():
    page = (ROOT / "docs/reference/tools.md").read_text()
    named = set(re.findall(r"`(\w+)[`:=]", page))
    missing = [option.name for option in fields(Tool) if option.name not in named]
    assert not missing, f"describe {missing} in docs/reference/tools.md"


async def test_the_workflow_example_runs(rig):
    await rig.start(python=blocks(ROOT / "docs/reference/workflows.md", "python")[0])
    views = [
        await rig.submit({"employee": str(cents), "cents": cents}, "expense", task_id=str(cents))
        for cents in (4000, 6000, 60000)
    ]
    assert [view.outcome for view in views] == ["paid", None, "declined"]
    assert views[1].requests[0].text == "6000 claims 6000"


async def test_the_client_example_runs_and_what_it_meets_fits_the_contracts(rig, world):
    world.script(calls("restart", printer_id="PRN-001"), says("It is back."))
    tool = rig.tool("restart", "critical", approval={"approvers": ["requester"]})
    await rig.start(tool, agents={"printer": {"tools": ["restart"]}})
    env = {
        "HANDRAIL_URL": rig.urls["intake"],
        "HANDRAIL_INTERVENTION_URL": rig.urls["intervention"],
        "HANDRAIL_API_KEY": KEYS["alice"],
    }
    (example,) = blocks(ROOT / "docs/reference/api.md", "python client")
    run = await asyncio.create_subprocess_exec(sys.executable, "-c", example, env=env, stdout=-1)
    assert (await run.communicate())[0] == b"restart {'printer_id': 'PRN-001'}\nIt is back.\n"

    def contract(name):
        return json.loads((ROOT / f"contracts/schemas/{name}.json").read_text())

    view = await rig.client().get("ticket-42")
    jsonschema.validate(view.model_dump(mode="json"), contract("task_view"))
    for event in await rig.events(task_id="ticket-42"):
        jsonschema.validate(event, contract("event"))
    for name, model in (("task_message", "TaskMessage"), ("intervention", "Intervention")):
        for block in (block for page in PAGES for block in blocks(page, f"json {model}")):
            jsonschema.validate(json.loads(block), contract(name))


def test_the_paths_in_the_contributors_guide_exist():
    text = (ROOT / "docs/contributing.md").read_text()
    paths = re.findall(r"`(\w[\w/]*/\w+\.(?:py|lua|toml|md))`", text)
    assert len(paths) > 50
    missing = [p for p in paths if not any((root / p).exists() for root in (ROOT, SOURCE))]
    assert missing == []
