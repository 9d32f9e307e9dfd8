"""Tests the shipped rules and dashboard on a real Prometheus that scrapes a real fleet."""

import asyncio
import json
import os
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from ruamel.yaml import YAML

from handrail.dev.processes import Process, free_port
from support.rig import ACME
from support.waiting import until
from support.world import calls, says

ROOT = Path(__file__).parents[2]
SHIPPED = ROOT / "infra/prometheus"
PANELS = json.loads((ROOT / "infra/grafana/dashboards/handrail.json").read_text())["panels"]
QUERIES = [t["expr"].replace("$__rate_interval", "1m") for p in PANELS for t in p["targets"]]
RULES = [r for g in YAML(typ="safe").load(SHIPPED / "rules.yml")["groups"] for r in g["rules"]]


def program(name):
    """Returns the path of one of Prometheus's programs. If it is missing, skips, or fails in CI."""
    if found := shutil.which(name):
        return found
    reason = f"needs {name} on PATH: `apt-get install prometheus` or `brew install prometheus`"
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.mark.parametrize("command", ["check config prometheus.yml", "test rules rules.test.yml"])
def test_promtool_agrees(command):
    subprocess.run([program("promtool"), *command.split()], cwd=SHIPPED, check=True)


def test_every_alert_has_a_case_and_is_in_the_manual():
    for page in (SHIPPED / "rules.test.yml", ROOT / "docs/reference/telemetry.md"):
        named = set(re.findall(r"Handrail[A-Z]\w+", page.read_text()))
        assert named == {rule["alert"] for rule in RULES if "alert" in rule}


@pytest.fixture
def prometheus(tmp_path):
    """Yields a function that starts Prometheus on some replicas, and returns its API's URL."""
    started, executable = [], program("prometheus")

    def start(*replicas):
        targets = [{"targets": [f"127.0.0.1:{replica.port}" for replica in replicas]}]
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(SHIPPED / "rules.yml")],
            "scrape_configs": [{"job_name": "handrail", "static_configs": targets}],
        }
        (tmp_path / "prometheus.yml").write_text(json.dumps(config))
        address = f"127.0.0.1:{free_port()}"
        flags = [f"--web.listen-address={address}", "--config.file=prometheus.yml"]
        command = [executable, *flags, "--storage.tsdb.path=data"]
        started.append(Process(command, log=tmp_path / "prometheus.log", cwd=tmp_path))
        return f"http://{address}/api/v1"

    yield start
    for process in started:
        process.kill()


async def test_every_query_runs_and_names_metrics_that_exist(rig, world, prometheus):
    world.script(calls("pay"), says("Paid."))
    tenants = {"acme": ACME | {"quotas": {"pay": "1/hour"}}}
    rig.configure(rig.tool("pay", "critical", cost=1), tenants=tenants)
    replicas = await asyncio.gather(*map(rig.spawn, ("intake", "intervention", "worker")))
    api = prometheus(*replicas)

    async def get(path, **params):
        reply = (await rig.http.get(f"{api}/{path}", params=params)).json()
        assert reply["status"] == "success", (params, reply)
        return reply["data"]

    async def has_data(query):
        try:
            found = (await get("query", query=query))["result"]
        except (httpx.TransportError, json.JSONDecodeError):  # Prometheus is still starting.
            return False
        return any(series["value"][1] != "NaN" for series in found)

    async def all_have_data():
        lacking[:] = [query for query in lacking if not await has_data(query)]
        return not lacking

    scraped = "sum(handrail_tasks_finished_total) and sum(handrail_submissions_total)"
    for task_id in ("before", "after"):  # `rate` needs two samples that differ.
        await rig.submit(task_id=task_id)
        await rig.client().approve(task_id)
        await until(lambda: has_data(scraped))
    lacking = list(QUERIES)
    with suppress(AssertionError):  # The assertion below names the queries that have no data.
        await until(all_have_data)
    assert lacking == []

    async def evaluated():
        rules = [rule for group in (await get("rules"))["groups"] for rule in group["rules"]]
        return all(rule["health"] != "unknown" for rule in rules) and rules

    rules = await until(evaluated)
    assert [rule["health"] for rule in rules] == ["ok"] * len(RULES)
    assert [rule["name"] for rule in rules if rule.get("state") == "firing"] == []
    pages = [(await rig.http.get(f"{replica.url}/metrics")).text for replica in replicas]
    exported = set(re.findall(r"^# TYPE (handrail_\w+)", "".join(pages), re.MULTILINE))
    used = " ".join([*QUERIES, *(rule["expr"] for rule in RULES)]).replace("_bucket", "")
    assert set(re.findall(r"handrail_\w+", used)) <= exported
    assert (
        set(re.findall(r"`(handrail_\w+)", (ROOT / "docs/reference/telemetry.md").read_text()))
        == exported
    )
