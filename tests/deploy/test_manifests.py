"""Tests compose.yaml and the Kubernetes manifests, as docker-compose and kustomize read them."""

import json
import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
import kubernetes_validate
import pytest
from cloudcoil.models.keda.v1alpha1 import ScaledObject
from prometheus_client import REGISTRY
from ruamel.yaml import YAML

from handrail.cli.commands.options import read_settings
from handrail.cli.commands.services import COMMANDS
from handrail.dev.processes import free_port
from handrail.dev.programs import Executable, find
from support.waiting import until

ROOT = Path(__file__).parents[2]
COMPOSE = Executable("docker-compose", "docker-compose 5.*", "Put docker-compose on PATH.")
KUSTOMIZE = Executable("kustomize", "kustomize 5.*", "Put kustomize on PATH.")
PASSWORDS = [f"{user}_PASSWORD" for user in ("RABBITMQ", "SUBMITTER", "APPROVER", "REDIS")]
SERVICES = {command.name: command for command in COMMANDS}


def compose(project, **variables):
    env = {"HANDRAIL_PROJECT": str(project), **dict.fromkeys(PASSWORDS, "secret"), **variables}
    flags = ["--env-file", os.devnull, "--profile", "*"]
    command = [find(COMPOSE), *flags, "config", "--format", "json"]
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


def options_of(arguments):
    """Parses a service's arguments as the CLI does, and raises on an unknown flag."""
    name, *flags = arguments
    return SERVICES[name].make_context(name, flags).params


@pytest.fixture(scope="module")
def containers(tmp_path_factory):
    result = compose(tmp_path_factory.mktemp("project"))
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


@pytest.fixture(scope="module")
def objects():
    built = subprocess.check_output([find(KUSTOMIZE), "build", ROOT / "infra/kubernetes"])
    return {(o["kind"], o["metadata"]["name"]): o for o in YAML(typ="safe").load_all(built)}


@pytest.mark.parametrize("password", PASSWORDS)
def test_compose_has_no_default_password(tmp_path, password):
    result = compose(tmp_path, **{password: ""})
    assert result.returncode != 0
    assert password in result.stderr


def test_compose_publishes_on_loopback_and_mounts_what_exists(containers):
    ports = [port for container in containers.values() for port in container.get("ports", ())]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert not {"ports", "container_name"} & containers["worker"].keys()  # Both break --scale.
    mounts = [mount for container in containers.values() for mount in container.get("volumes", ())]
    sources = [Path(mount["source"]) for mount in mounts if mount["type"] == "bind"]
    assert [source for source in sources if not source.exists()] == []


@pytest.mark.parametrize("name", SERVICES)
def test_compose_starts_a_service_where_it_probes_it(containers, name):
    container = containers[name]
    options, env = options_of(container["command"]), container["environment"]
    probed = urlsplit(container["healthcheck"]["test"][-1]).port
    assert (container["command"][0], options["host"], options["port"]) == (name, "0.0.0.0", probed)
    read_settings(env["HANDRAIL_AMQP_URL"], env["HANDRAIL_REDIS_URL"], "handrail", "10s", None)


def test_kubernetes_objects_fit_their_schemas(objects):
    for (kind, _), body in objects.items():
        if kind == "ScaledObject":  # The model drops a field that it does not know.
            read = ScaledObject.model_validate(body).model_dump(by_alias=True, exclude_unset=True)
            assert read == body
        else:
            for version in ("1.30", "1.37"):
                kubernetes_validate.validate(body, version, strict=True)


@pytest.mark.parametrize("name", SERVICES)
def test_kubernetes_starts_a_service_where_it_probes_and_protects_it(objects, name):
    deployment = objects["Deployment", name]["spec"]
    (container,) = deployment["template"]["spec"]["containers"]
    options, (port,) = options_of(container["args"]), container["ports"]
    assert (options["host"], options["port"]) == ("0.0.0.0", port["containerPort"])
    assert objects["PodDisruptionBudget", name]["spec"]["selector"] == deployment["selector"]


async def test_a_pod_without_the_broker_does_not_start_but_stays_in_service(objects, rig):
    (container,) = objects["Deployment", "intake"]["spec"]["template"]["spec"]["containers"]
    nowhere = f"amqp://127.0.0.1:{free_port()}/"
    rig.servers = SimpleNamespace(amqp_url=nowhere, redis_url=rig.servers.redis_url)

    async def passes(probe):
        with suppress(httpx.TransportError):
            path = container[f"{probe}Probe"]["httpGet"]["path"]
            return (await rig.request("GET", path)).is_success

    rig.configure()
    rig.launch("intake")
    await until(lambda: passes("readiness"), timeout=60)
    assert (await passes("liveness"), await passes("startup")) == (True, False)


def test_the_scaler_asks_for_a_metric_that_exists(objects):
    (trigger,) = objects["ScaledObject", "worker"]["spec"]["triggers"]
    (metric,) = re.findall(r"handrail_\w+", trigger["metadata"]["query"])
    assert metric in {family.name for family in REGISTRY.collect()}
