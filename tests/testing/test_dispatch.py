"""Tests that the test kit makes the same checks before a call as a worker does."""

import logging
import subprocess
import sys
from dataclasses import replace

import pytest

from handrail import Agent, tool
from handrail.config import Tenant
from handrail.telemetry.logs import PlainFormatter
from handrail.testing import calls, run, says
from handrail.testing.project import minimal_project
from handrail.testing.runner import Scenario, ScenarioRunner


@tool(level="read")
def look() -> None: ...


@tool(sensitive=["card"])
def charge(card: str) -> None:
    logging.getLogger("shop").warning("charging %s", card)


shop = Agent("shop", tools=[look, charge])
CHARGE = calls("charge", card="4111111111111111")


async def test_a_tool_that_the_tenant_may_no_longer_use_is_not_called():
    project, charged = minimal_project(shop), []

    def withdraw_charge():
        project.tenants["default"] = Tenant(tools=["look"])

    scenario = Scenario(
        agent="shop",
        input="Go.",
        model=[calls("look"), CHARGE, says("Sorry.")],
        tools={"look": withdraw_charge, "charge": lambda card: charged.append(card)},
    )
    task, problems = await ScenarioRunner(project, scenario).run()
    assert (problems, charged) == ([], [])
    assert "may no longer use it" in task.prompts[2]["messages"][-1]["content"]


async def test_a_task_that_needs_what_the_project_lacks_fails_instead_of_waiting_for_ever():
    project = replace(minimal_project(shop), tools={"charge": charge})
    scenario = Scenario(agent="shop", input="Go.", model=[calls("look")])
    task, problems = await ScenarioRunner(project, scenario).run()
    assert problems == ["the task would wait for a worker that has tool look"]
    assert task.calls == []


def test_what_a_real_tool_logs_is_masked_as_on_a_worker(caplog, monkeypatch):
    monkeypatch.setattr(caplog.handler, "formatter", PlainFormatter())
    run(shop, "Go.", model=[CHARGE, says("Done.")], real=["charge"])
    assert "charging ****1111" in caplog.text


@pytest.mark.parametrize(
    ("statement", "unwanted"),
    [
        ("import handrail.testing", {"redis", "aiohttp.web", "mcp"}),
        ("from handrail.worker import Worker", {"mcp", "opentelemetry.sdk.trace"}),
    ],
)
def test_slow_imports_are_left_until_they_are_needed(statement, unwanted):
    code = f"import sys; {statement}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert unwanted.isdisjoint(loaded)
