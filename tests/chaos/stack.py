"""The services as processes behind proxies, started again when they die, as by a supervisor."""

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
from chaos.proxy import Proxy
from chaos.stories import project
from handrail.dev.processes import LOOPBACK, Process, free_port
from support.sentinel import redis_group

STEADY = "-steady"  # Ends the names of the replicas that are never restarted.


@contextmanager
def with_sentinel(servers, directory, waits_for):
    """Their broker, and a primary with two replicas and three sentinels."""
    with redis_group(directory) as group:
        yield SimpleNamespace(
            **vars(group.with_broker(servers, f"replicas={waits_for}")), group=group
        )


def give(order, text):
    """So that the launcher never reads half of it."""
    draft = order.with_name("draft")
    draft.write_text(str(text))
    draft.rename(order)


class Replica:
    def __init__(self, stack, name, wires):
        self._stack, self.name, self.wires = stack, name, wires
        self.service, self.steady = name.partition("-")[0], name.endswith(STEADY)
        self.launch()

    def launch(self):
        stack, self.port = self._stack, free_port()
        immune = self.steady and self.service == "worker"
        env = stack.env | {
            "CHAOS_REPLICA": self.name,
            "HANDRAIL_CONFIG": str(stack.directory / f"{'immune' if immune else 'handrail'}.yaml"),
            **{f"HANDRAIL_{name.upper()}_URL": wire.url for name, wire in self.wires.items()},
        }
        command = [sys.executable, "-P", "-m", "chaos.launcher", self.service]
        log = stack.directory / "logs" / f"{self.name}.log"
        self.process = Process([*command, "--port", str(self.port)], log=log, env=env, grace=120)

    @property
    def url(self):
        return f"http://{LOOPBACK}:{self.port}"

    @property
    def megabytes(self):
        return psutil.Process(self.process.pid).memory_info().rss / 2**20

    def order(self, name):
        return self._stack.directory / "orders" / f"{self.name}.{name}"

    def signal(self, number):
        if self.process.alive:
            os.kill(self.process.pid, number)

    async def answers(self, path="/readyz"):
        with suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(5), self._stack.http.get(self.url + path) as response:
                return response.ok
        return False

    async def until_it_answers(self, path="/readyz"):
        while not await self.answers(path):  # noqa: ASYNC110
            await asyncio.sleep(0.1)


class Stack:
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
        (self.directory / "orders").mkdir()
        for name, has_poison in (("handrail", True), ("immune", False)):
            (self.directory / f"{name}.yaml").write_text(json.dumps(project(url, has_poison)))

    async def __aenter__(self):
        async with AsyncExitStack() as exits:
            connector = aiohttp.TCPConnector(limit=0)
            self.http = await exits.enter_async_context(aiohttp.ClientSession(connector=connector))
            # Sentinels give out the primary's own address, so no proxy can stand before it.
            urls = [(name, url) for name, url in self._urls.items() if "+sentinel" not in url]
            for name in self._names:
                wires = {n: await exits.enter_async_context(Proxy(url, name)) for n, url in urls}
                self.replicas.append(replica := Replica(self, name, wires))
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

    async def supervise(self, on_surprise):
        while True:
            await asyncio.sleep(0.02)
            for replica in (replica for replica in self.replicas if not replica.process.alive):
                code = replica.process.kill()
                if code not in (-signal.SIGKILL, poison.EXIT_CODE):
                    on_surprise(f"{replica.name} exited with {code}: {replica.process.tail(8)}")
                with self._timeline.during("death", replica.name):
                    replica.launch()

    def errors(self):
        """How often the services logged each kind of error."""
        found = Counter()
        for log in (self.directory / "logs").iterdir():
            for line in log.read_text(errors="replace").splitlines():
                with suppress(ValueError):
                    entry = json.loads(line)
                    if entry["level"].lower() in ("error", "critical"):
                        found[entry.get("event") or entry["message"].splitlines()[0][:60]] += 1
        return found
