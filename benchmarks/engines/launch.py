"""Starts each engine's servers afresh, and runs its driver against them."""

import json
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

from handrail.dev.fleet import Fleet
from handrail.dev.processes import LOOPBACK, Process, free_port
from handrail.dev.servers import local_servers
from harness import printer
from harness.callers import expect
from harness.deployment import sample
from harness.programs import HOME, listening, url


def drive(directory, env, charged, module, *arguments):
    """Runs a driver module and returns its figures.

    The CPU figures cover the driver itself and the processes in `charged`.
    """
    env = env | {"CHARGED_PIDS": json.dumps({name: p.pid for name, p in charged.items()})}
    command = [sys.executable, "-m", f"engines.{module}", *arguments]
    driver = Process(command, log=directory / "driver.log", env=env, cwd=HOME, name=module)
    driver.finish()
    return json.loads(next(line for line in driver.new_lines() if line.startswith('{"rate"')))


def handrail(transport, directory, env, quotas=printer.QUOTAS):
    config = directory / "handrail.yaml"
    config.write_text(json.dumps(printer.configuration(env["WORLD_URL"], quotas)))
    with (
        local_servers(directory / "servers") as servers,
        Fleet(config, directory, servers.amqp_url, servers.redis_url) as fleet,
    ):
        replicas = {name: fleet.launch(name) for name in ("intake", "worker", "intervention")}
        charged = {name: replica.wait_until_ready().process for name, replica in replicas.items()}
        charged |= {"redis": servers.redis, "rabbitmq": servers.rabbit}
        access = {"HANDRAIL_URL": replicas["intake"].url, "HANDRAIL_API_KEY": fleet.key("default")}
        figures = drive(directory, env | fleet.env | access, charged, "drive_handrail", transport)
        page = replicas["worker"].get("/metrics").text
        expect(sample(page, "handrail_throttled_total"), 0, "A quota held calls back.")
        return figures


def floor(client, directory, env):
    with local_servers(directory / "servers") as servers:
        urls = {"HANDRAIL_AMQP_URL": servers.amqp_url, "HANDRAIL_REDIS_URL": servers.redis_url}
        charged = {"redis": servers.redis, "rabbitmq": servers.rabbit}
        return drive(directory, env | urls | {"CLIENT": client}, charged, "floor")


def restate(directory, env):
    node, admin, ingress, service = (free_port() for _ in range(4))
    config = directory / "restate.toml"
    config.write_text(
        f'base-dir = "{directory}/data"\ndisable-telemetry = true\nlisten-mode = "tcp"\n'
        f'bind-ip = "{LOOPBACK}"\nbind-port = {node}\nadvertised-host = "{LOOPBACK}"\n'
        f'[admin]\nbind-address = "{LOOPBACK}:{admin}"\n'
        f'[ingress]\nbind-address = "{LOOPBACK}:{ingress}"\n'
    )
    granian = [sys.executable, "-m", "granian", "--interface=asgi", "--http=2", "--loop=uvloop"]
    granian += ["--host", LOOPBACK, "--port", service, "engines.peer_restate:app"]
    with (
        listening(directory, ingress, "restate-server", "--config-file", config) as server,
        listening(directory, service, *granian, env=env) as app,
    ):
        urls = {"SERVICE_URL": url(service), "ADMIN_URL": url(admin), "INGRESS_URL": url(ingress)}
        return drive(directory, env | urls, {"restate": server, "service": app}, "peer_restate")


@contextmanager
def postgres(directory):
    """Runs PostgreSQL. Its commits do not wait for the disk, which favours the engines on it."""
    port, data, as_user = free_port(), directory / "data", []
    if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
        shutil.chown(directory, "nobody")
        as_user = ["setpriv", "--reuid=nobody"]
    initdb = [*as_user, "initdb", "--no-sync", "--username=postgres", "--encoding=UTF8", data]
    Process(initdb, log=directory / "initdb.log", cwd=directory).finish()
    command = [*as_user, "postgres", "-D", data, "-h", LOOPBACK, "-p", port, "-k", directory]
    with listening(directory, port, *command, "--synchronous_commit=off", cwd=directory) as server:
        server.wait_until(lambda: "ready to accept" in server.tail(), "become ready")
        yield server, f"postgresql://postgres@{LOOPBACK}:{port}/"


def on_postgres(module, directory, env):
    with postgres(directory) as (server, address):
        return drive(directory, env | {"POSTGRES_URL": address}, {"postgres": server}, module)


def temporal(directory, env):
    """Measures Temporal on its development server, which keeps everything in memory."""
    port = free_port()
    command = ["temporal", "server", "start-dev", "--headless", "--ip", LOOPBACK, "--port", port]
    with listening(directory, port, *command) as server:
        server.wait_until(lambda: "Server:" in server.tail(), "become ready")
        env = env | {"TEMPORAL_ADDRESS": f"{LOOPBACK}:{port}"}
        return drive(directory, env, {"temporal": server}, "peer_temporal")


@dataclass(frozen=True)
class Engine:
    run: Callable
    # A peer is an engine other than Handrail. Only a peer needs a program and a library.
    program: str | None = None
    library: str | None = None
    by_default: bool = True

    def is_installed(self):
        return not self.program or bool(shutil.which(self.program) and find_spec(self.library))


ENGINES = {
    "handrail-http": Engine(partial(handrail, "http")),
    "handrail-amqp": Engine(partial(handrail, "amqp")),
    "restate": Engine(restate, "restate-server", "restate"),
    "langgraph": Engine(partial(on_postgres, "peer_langgraph"), "initdb", "langgraph"),
    "dbos": Engine(partial(on_postgres, "peer_dbos"), "initdb", "dbos"),
    "temporal": Engine(temporal, "temporal", "temporalio"),
    "floor": Engine(partial(floor, "aiohttp")),
    "floor-httpx": Engine(partial(floor, "httpx"), by_default=False),
    "handrail-no-quota": Engine(partial(handrail, "http", quotas={}), by_default=False),
}
