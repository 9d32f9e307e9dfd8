"""Runs the services as processes behind proxies, and restarts those that die."""

import asyncio
import json
import os
import random
import signal
import sys
from collections import Counter
from contextlib import AsyncExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import psutil

from chaos import poison
from chaos.project import project
from chaos.proxy import Proxy
from handrail.dev.processes import LOOPBACK, Process, free_port
from support.sentinel import redis_group

# A replica whose name has this suffix is never restarted, so that a memory leak in it would show.
STEADY = "-steady"


@contextmanager
def with_sentinel(servers, directory, waits_for):
    """Yields `servers` with Redis replaced by a primary, two Redis replicas and three sentinels.

    Handrail waits for `waits_for` Redis replicas to acknowledge a commit.
    """
    with redis_group(directory) as group:
        yield SimpleNamespace(
            **vars(group.with_broker(servers, f"replicas={waits_for}")), group=group
        )


def write_order(order, text):
    """Writes a control file for `launcher`. The rename keeps it from being read half written."""
    draft = order.with_name("draft")
    draft.write_text(str(text))
    draft.rename(order)


class Replica:
    """One named replica of a service. It keeps its name and its proxies across restarts."""

    def __init__(self, fleet, name, proxies):
        self._fleet, self.name, self.proxies = fleet, name, proxies
        self.service, self.steady = name.partition("-")[0], name.endswith(STEADY)
        self.launch()

    def launch(self):
        fleet, self.port = self._fleet, free_port()
        immune = self.steady and self.service == "worker"
        env = fleet.env | {
            "CHAOS_REPLICA": self.name,
            "HANDRAIL_CONFIG": str(fleet.directory / f"{'immune' if immune else 'handrail'}.yaml"),
            **{f"HANDRAIL_{name.upper()}_URL": proxy.url for name, proxy in self.proxies.items()},
        }
        command = [sys.executable, "-P", "-m", "chaos.launcher", self.service]
        log = fleet.directory / "logs" / f"{self.name}.log"
        self.process = Process([*command, "--port", str(self.port)], log=log, env=env, grace=120)

    @property
    def url(self):
        return f"http://{LOOPBACK}:{self.port}"

    @property
    def megabytes(self):
        return psutil.Process(self.process.pid).memory_info().rss / 2**20

    def order(self, name):
        """Returns the path of one of this replica's control files, which `launcher` describes."""
        return self._fleet.directory / "orders" / f"{self.name}.{name}"

    def signal(self, number):
        if self.process.alive:
            os.kill(self.process.pid, number)

    async def answers(self, path="/readyz"):
        with suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(5), self._fleet.http.get(self.url + path) as response:
                return response.ok
        return False

    async def until_it_answers(self, path="/readyz"):
        while not await self.answers(path):  # noqa: ASYNC110
            await asyncio.sleep(0.1)


class SupervisedFleet:
    """Starts the named replicas, such as "worker-1", and kills them at exit."""

    def __init__(self, directory, servers, timeline, names, env):
        self.directory, self.servers, self._timeline = directory, servers, timeline
        self._names, self._exits = names, AsyncExitStack()
        path = [str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH")]
        self._urls = {"redis": servers.redis_url, "amqp": servers.amqp_url}
        self.env = env | {
            "HANDRAIL_REDIS_URL": servers.redis_url,
            "CHAOS_ORDERS": str(directory / "orders"),
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
        }
        self.replicas = []

    def configure(self, url):
        """Writes the config, and a copy without the poison tool for the steady worker."""
        (self.directory / "orders").mkdir()
        for name, has_poison in (("handrail", True), ("immune", False)):
            (self.directory / f"{name}.yaml").write_text(json.dumps(project(url, has_poison)))

    async def __aenter__(self):
        async with AsyncExitStack() as exits:
            connector = aiohttp.TCPConnector(limit=0)
            self.http = await exits.enter_async_context(aiohttp.ClientSession(connector=connector))
            # Sentinels report the primary's real address, so clients would bypass a proxy.
            urls = [(name, url) for name, url in self._urls.items() if "+sentinel" not in url]
            for name in self._names:
                proxies = {n: await exits.enter_async_context(Proxy(url, name)) for n, url in urls}
                self.replicas.append(replica := Replica(self, name, proxies))
                exits.callback(lambda replica=replica: replica.process.kill())
            for replica in self.replicas:
                while not await replica.answers():
                    replica.process.require_alive()
                    await asyncio.sleep(0.1)
            self._exits = exits.pop_all()
        return self

    async def __aexit__(self, *_):
        await self._exits.aclose()

    def of(self, service):
        return [replica for replica in self.replicas if replica.service == service]

    def url_of(self, service):
        return random.choice(self.of(service)).url

    async def supervise(self, on_unexpected_exit):
        """Restarts each replica that dies, and reports any exit that no fault explains."""
        while True:
            await asyncio.sleep(0.02)
            for replica in (replica for replica in self.replicas if not replica.process.alive):
                code = replica.process.kill()
                if code not in (-signal.SIGKILL, poison.EXIT_CODE):
                    on_unexpected_exit(
                        f"{replica.name} exited with {code}: {replica.process.tail(8)}"
                    )
                with self._timeline.during("death", replica.name):
                    replica.launch()

    def errors(self):
        """Counts the errors in the services' logs, by kind."""
        found = Counter()
        for log in (self.directory / "logs").iterdir():
            for line in log.read_text(errors="replace").splitlines():
                with suppress(ValueError):
                    entry = json.loads(line)
                    if entry["level"].lower() in ("error", "critical"):
                        found[entry.get("event") or entry["message"].splitlines()[0][:60]] += 1
        return found
