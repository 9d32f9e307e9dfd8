"""Runs the yardstick task through each engine in turn, several times, and prints a table."""

import json
import shutil
import statistics
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import click

import workload
from handrail.dev.fleet import Fleet
from handrail.dev.processes import Process, free_port, is_free
from handrail.dev.servers import local_servers

HERE = Path(__file__).parent
FIGURES = {
    "cpu_ms_per_task": "CPU ms per task",
    "tasks_per_s": "Tasks/s",
    "lone_task_ms": "One task alone, ms",
}


def url(port):
    return f"http://127.0.0.1:{port}"


@contextmanager
def listening(directory, port, *command, env=None):
    with Process(command, log=directory / f"{port}.log", env=env, cwd=HERE) as process:
        process.wait_until(lambda: not is_free(port), "listen")
        yield process


def drive(directory, env, servers, *script):
    """`servers` are charged for their CPU, as the driver is."""
    env = env | {"SERVER_PIDS": " ".join(str(server.pid) for server in servers.values())}
    driver = Process([sys.executable, *script], log=directory / "driver.log", env=env, cwd=HERE)
    driver.finish()
    result = json.loads(driver.tail(1))
    return result | {
        "by_process": dict(zip(["driver", *servers], result["by_process"], strict=True))
    }


def configuration(world):
    tools = {
        tool["name"]: {
            "description": tool["description"],
            "parameters": tool["parameters"],
            "http": {"url": f"{world}/tools/{tool['name']}"},
            "level": "write" if tool["name"] == "restart_printer" else "read",
        }
        for tool in (entry["function"] for entry in workload.TOOLS)
    }
    return {
        "models": {"default": {"kind": "openai", "url": f"{world}/v1", "name": "m"}},
        "tools": tools,
        "agents": {"printer": {"instructions": workload.SYSTEM, "tools": list(tools)}},
    }


def handrail(entrance, directory, env):
    config = directory / "handrail.yaml"
    config.write_text(json.dumps(configuration(env["WORLD_URL"])))
    with (
        local_servers(directory / "servers") as servers,
        Fleet(config, directory, servers.amqp_url, servers.redis_url) as fleet,
    ):
        replicas = {name: fleet.launch(name) for name in ("intake", "worker", "intervention")}
        charged = {name: replica.wait_until_ready().process for name, replica in replicas.items()}
        charged |= {"redis": servers.redis, "rabbitmq": servers.rabbit}
        access = {"HANDRAIL_URL": replicas["intake"].url, "HANDRAIL_API_KEY": fleet.key("default")}
        return drive(directory, env | fleet.env | access, charged, "drive_handrail.py", entrance)


def floor(client, directory, env):
    with local_servers(directory / "servers") as servers:
        urls = {"HANDRAIL_AMQP_URL": servers.amqp_url, "HANDRAIL_REDIS_URL": servers.redis_url}
        charged = {"redis": servers.redis, "rabbitmq": servers.rabbit}
        return drive(directory, env | urls | {"CLIENT": client}, charged, "floor.py")


def restate(directory, env):
    node, admin, ingress, service = (free_port() for _ in range(4))
    config = directory / "restate.toml"
    config.write_text(
        f'base-dir = "{directory}/data"\ndisable-telemetry = true\nlisten-mode = "tcp"\n'
        f'bind-ip = "127.0.0.1"\nbind-port = {node}\nadvertised-host = "127.0.0.1"\n'
        f'[admin]\nbind-address = "127.0.0.1:{admin}"\n'
        f'[ingress]\nbind-address = "127.0.0.1:{ingress}"\n'
    )
    granian = [
        sys.executable,
        "-m",
        "granian",
        "--interface",
        "asgi",
        "--http",
        "2",
        "--loop",
        "uvloop",
    ]
    granian += ["--host", "127.0.0.1", "--port", str(service), "peer_restate:app"]
    with (
        listening(directory, ingress, "restate-server", "--config-file", config) as server,
        listening(directory, service, *granian, env=env) as app,
    ):
        urls = {"SERVICE_URL": url(service), "ADMIN_URL": url(admin), "INGRESS_URL": url(ingress)}
        return drive(directory, env | urls, {"restate": server, "service": app}, "peer_restate.py")


ENGINES = {
    "handrail-http": partial(handrail, "http"),
    "handrail-amqp": partial(handrail, "amqp"),
    "restate": restate,
    "floor": partial(floor, "aiohttp"),
    "floor-httpx": partial(floor, "httpx"),
}


def cell(runs, figure):
    values = [run[figure] for run in runs]
    return f"{statistics.median(values):g} ({min(values):g} to {max(values):g})"


@click.command()
@click.argument("engines", nargs=-1, type=click.Choice(list(ENGINES)))
@click.option("--rounds", default=3)
@click.option("--tasks", default=3000)
def main(engines, rounds, tasks):
    """Time ENGINES, by default all. Restate runs if `restate-server` is on PATH."""
    engines = engines or [
        name for name in ENGINES if name != "restate" or shutil.which("restate-server")
    ]
    runs, port = {name: [] for name in engines}, free_port()
    env = {"WORLD_URL": url(port), "TASKS": str(tasks)}
    for _ in range(rounds):
        for name in engines:
            with (
                tempfile.TemporaryDirectory() as scratch,
                listening(Path(scratch), port, sys.executable, "world.py", str(port)),
            ):
                runs[name].append(ENGINES[name](Path(scratch), env))
            click.echo(f"{name}: {runs[name][-1]}", err=True)
    cpu = {name: statistics.median(run["cpu_ms_per_task"] for run in runs[name]) for name in runs}
    click.echo(f"| Engine | {' | '.join(FIGURES.values())} | Tasks per CPU-second, Restate = 1 |")
    click.echo("|---" * 5 + "|")
    for name in runs:
        ratio = f"{cpu['restate'] / cpu[name]:.1f}" if "restate" in cpu else ""
        click.echo(f"| {name} | {' | '.join(cell(runs[name], f) for f in FIGURES)} | {ratio} |")


if __name__ == "__main__":
    main()
