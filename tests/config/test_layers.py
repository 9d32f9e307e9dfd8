"""Checks that stored changes to tools apply on top of the file, separately for each tenant."""

import json

import pytest

from handrail.config import changes, load
from handrail.config.changes import ToolChange
from handrail.config.layers import apply_changes
from handrail.config.strictness import loosened
from handrail.sdk import Http, Tool
from handrail.sdk.fields import definition

HTTP = {"http": {"url": "http://127.0.0.1:1/"}}
WORKFLOW = """
from handrail import End, State, Workflow

def version(number):
    flow = Workflow("order", State, version=number)
    flow.step("pay", ["pay"])
    flow.step("done", End("done"))
    return flow

first, second = version(1), version(2)
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "layered_orders.py").write_text(WORKFLOW)
    config = {
        "imports": ["layered_orders"],
        "models": {"default": {"kind": "openai", "url": "http://127.0.0.1:1/v1"}},
        "tools": {"pay": HTTP},
        "agents": {name: {"instructions": "Help."} for name in ("agent", "other")},
        "tenants": {f"t{n}": {} for n in range(50)} | {"listed": {"tools": ["pay"]}},
    }
    (path := tmp_path / "handrail.yaml").write_text(json.dumps(config))
    return load(path)


def adding(tenant, tool="ship", **settings):
    return ToolChange(
        tool=tool,
        by=f"{tenant}/admin",
        at=0,
        settings=HTTP | settings,
        agents=("agent",),
        tenant=tenant,
        scoped=True,
    )


def test_one_tenants_change_compiles_only_its_own_agent_again(project):
    history = [adding(f"t{n}") for n in range(50)]
    before = apply_changes(project, history)
    after = apply_changes(project, [*history, adding("t7", "track")], before).project

    rebuilt = [t for t in after.by_tenant if after.of(t) is not before.project.of(t)]
    assert rebuilt == ["t7"]
    assert after.of("t7").programs["agent"].own_tools == ("ship", "track")
    assert after.of("t7").programs["other"] is project.programs["other"]
    assert after.programs["agent"].own_tools == ()


def test_a_change_reaches_every_version_of_a_workflow_for_its_tenant_only(project):
    change = ToolChange("pay", "t1/admin", 0, {"level": "critical"}, tenant="t1", scoped=True)
    changed = apply_changes(project, [change]).project
    for tenant, level in [("t1", "critical"), ("t2", "write")]:
        own = changed.of(tenant)
        assert [own.versions["order", n].flow.tools["pay"].level for n in (1, 2)] == [level] * 2
        assert own.programs["order"] is own.versions["order", 2]


def test_a_change_that_cannot_be_applied_does_not_affect_other_changes(project, monkeypatch):
    def failing(declared, change):
        if change.tool == "odd":
            raise RecursionError
        return changed_tool(declared, change)

    changed_tool = changes.changed_tool
    monkeypatch.setattr(changes, "changed_tool", failing)
    history = [adding("t1", "odd"), adding("t1"), adding("t2", level="none"), adding("t3")]
    layers = apply_changes(project, [*history, adding("listed"), adding("gone")])

    assert {layer.tenant: list(layer.problems) for layer in layers if layer.problems} == {
        "t1": ["odd"],
        "t2": ["ship"],
        "listed": ["ship"],
    }
    assert [t for t in project.tenants if "ship" in layers.project.of(t).tools] == ["t1", "t3"]


def test_an_option_that_has_no_rule_cannot_be_changed():
    @definition
    class Newer(Tool):
        option: int = 0

    http = Http("http://127.0.0.1:1/")
    assert list(loosened(Newer(http), Newer(http, option=1, retries=0))) == ["option"]


@pytest.mark.parametrize(
    ("old", "new", "is_looser"),
    [(None, "1m", True), ("1m", "5s", True), ("1m", "2m", False), ("1m", None, False)],
)
def test_setting_or_shortening_settles_within_is_less_safe(old, new, is_looser):
    before, after = (Tool(Http("http://127.0.0.1:1/"), settles_within=time) for time in (old, new))
    assert list(loosened(before, after)) == ["settles_within"] * is_looser
