"""Measures fairness beside a backlog, a rate quota over four workers, and the cost of tenants."""

import asyncio
import json
import sys
import tempfile
import time
from bisect import bisect_left
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import click
import uvloop
from aiohttp import web

from handrail.dev.fleet import Fleet
from handrail.dev.processes import free_port
from handrail.dev.servers import local_servers
from meter import cpu_seconds
from workload import ANSWER, CONCURRENCY
from yardstick import configuration, listening, url

TOOL = "search_knowledge_base"  # The first that a task calls.
TRIALS = 20


class Witness:
    """Serves TOOL, and notes when each call comes and for whom. It answers when it is let."""

    def __init__(self, holds):
        self.port, self.calls, self._holds = free_port(), asyncio.Queue(), holds

    async def __aenter__(self):
        self._runner = web.ServerRunner(web.Server(self._serve), shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=2048).start()
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _serve(self, request):
        self.calls.put_nowait(call := Call(time.monotonic(), request.headers["Handrail-Tenant"]))
        if self._holds:
            await call.answer.wait()
        return web.json_response({})


@dataclass
class Call:
    at: float
    tenant: str
    answer: asyncio.Event = field(default_factory=asyncio.Event)


class Stage:
    """A fleet in a namespace of its own, with its intake running."""

    def __init__(self, fleet, http):
        self.fleet, self._http, self.replicas = fleet, http, []
        (self._intake,) = self.launch("intake")

    def launch(self, service, *flags, count=1):
        replicas = [self.fleet.launch(service, *flags) for _ in range(count)]
        self.replicas += replicas
        return [replica.wait_until_ready() for replica in replicas]

    async def submit(self, tenants, wait=0):
        """One task for each item."""
        tenants, address = iter(tenants), f"{self._intake.url}/v1/tasks?wait={wait}"

        async def client():
            for tenant in tenants:
                headers = {"Authorization": f"Bearer {self.fleet.key(tenant)}"}
                task = {"agent": "printer", "input": "PRN-001 will not connect."}
                async with self._http.post(address, json=task, headers=headers) as reply:
                    view = await reply.json()
                if wait and view["output"] != ANSWER:
                    raise RuntimeError(f"a task ended as {view}")

        await asyncio.gather(*(client() for _ in range(CONCURRENCY)))


@dataclass
class Bench:
    directory: Path
    servers: object
    world: str

    @asynccontextmanager
    async def stage(self, name, tenants, witness=None):
        settings, config = configuration(self.world), self.directory / f"{name}.yaml"
        if witness:
            settings["tools"][TOOL] |= {"http": {"url": url(witness.port)}, "timeout": "1m"}
        config.write_text(json.dumps(settings | {"tenants": tenants}))
        urls = self.servers.amqp_url, self.servers.redis_url
        with Fleet(config, self.directory / name, *urls, {"HANDRAIL_NAMESPACE": name}) as fleet:
            async with aiohttp.ClientSession(raise_for_status=True) as http:
                yield Stage(fleet, http)
            fleet.kill()


async def overtakers(bench, backlog):
    """The most tasks of a busy tenant that start between a quiet one's arrival and its start."""
    tenants = {"busy": {}, "quiet": {}}
    async with Witness(holds=True) as witness, bench.stage("fair", tenants, witness) as stage:
        await stage.submit(["busy"] * backlog)
        stage.launch("worker", "--concurrency", "1")

        async def after(call):
            call.answer.set()
            return await witness.calls.get()

        call, counts = await witness.calls.get(), []
        for _ in range(TRIALS):
            await stage.submit(["quiet"])
            counts.append(0)
            while (call := await after(call)).tenant == "busy":
                counts[-1] += 1
            for _ in range(3):  # It is quiet: it has used its turn, and does not need the next.
                call = await after(call)
        return max(counts)


async def quota(bench, rate, seconds):
    """The most calls in any one second as the tool sees them, and the share of the rate used."""
    tenants = {"acme": {"quotas": {TOOL: f"{rate}/second"}}}
    async with Witness(holds=False) as witness, bench.stage("quota", tenants, witness) as stage:
        await asyncio.to_thread(stage.launch, "worker", count=4)
        await stage.submit(["acme"] * rate * seconds)
        times = [(await witness.calls.get()).at for _ in range(rate * seconds)]
    peak = max(bisect_left(times, at + 1) - index for index, at in enumerate(times))
    # At the full rate, each call comes one second after the call `rate` places before it.
    gaps = [later - earlier for earlier, later in zip(times, times[rate:], strict=False)]
    return peak, len(gaps) / sum(gaps)


async def cpu_per_task(bench, count, tasks):
    """In ms, of intake, a worker, Redis and RabbitMQ."""
    names = [f"tenant{number}" for number in range(count)]
    tenants = {name: {"api_keys": [name], "max_running": 200} for name in names}
    async with bench.stage(f"cost{count}", tenants) as stage:
        stage.launch("worker")
        processes = [bench.servers.redis, bench.servers.rabbit]
        processes += (replica.process for replica in stage.replicas)
        await stage.submit((names[number % count] for number in range(300)), wait=60)
        before = sum(cpu_seconds(process.pid) for process in processes)
        await stage.submit((names[number % count] for number in range(tasks)), wait=60)
        return 1000 * (sum(cpu_seconds(process.pid) for process in processes) - before) / tasks


async def report(bench, backlog, rate, seconds, tasks):
    def row(*cells):
        click.echo(f"| {' | '.join(map(str, cells))} |")

    row("Figure", "Measured", "Target")
    row("---", "---", "---")
    one, many = [await cpu_per_task(bench, count, tasks) for count in (1, 1000)]
    row("CPU ms per task, 1 tenant", f"{one:.2f}", "")
    row("CPU ms per task, 1,000 tenants", f"{many:.2f} ({many / one - 1:+.0%})", "within 20%")
    peak, share = await quota(bench, rate, seconds)
    row(f"Most calls in any second at {rate}/second, 4 workers", peak, f"at most {rate}")
    row("Share of that quota used", f"{share:.1%}", "at least 95%")
    most = await overtakers(bench, backlog)
    row(f"Tasks that start before a quiet tenant's, of {backlog:,} queued", most, 0)


@click.command()
@click.option("--backlog", default=50_000, help="Tasks queued by the busy tenant.")
@click.option("--rate", default=50, help="The quota, in calls a second.")
@click.option("--seconds", default=15, help="How long the quota is saturated.")
@click.option("--tasks", default=2000, help="Tasks whose CPU is measured.")
def main(**sizes):
    port = free_port()
    with (
        tempfile.TemporaryDirectory() as scratch,
        listening(Path(scratch), port, sys.executable, "world.py", str(port)),
        local_servers(Path(scratch) / "servers") as servers,
    ):
        uvloop.run(report(Bench(Path(scratch), servers, url(port)), **sizes))


if __name__ == "__main__":
    main()
