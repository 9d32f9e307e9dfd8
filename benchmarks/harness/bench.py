"""Defines the context that each benchmark case receives, and the command that runs cases."""

import asyncio
import json
import os
import resource
import tempfile
import time
import uuid
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import click
import redis.asyncio as redis
import uvloop

from handrail.dev.fleet import Fleet
from handrail.dev.servers import Servers, local_servers
from harness.callers import session
from harness.deployment import Deployment
from harness.programs import HOME, world
from harness.recorder import Recorder
from harness.table import targets_header


@dataclass
class Bench:
    """The servers and settings that the cases of one run share."""

    directory: Path
    servers: Servers
    store: redis.Redis
    world: str  # The URL of the fast stand-in for the model and the tools.
    recorder: Recorder
    scale: float

    def size(self, full, least=2):
        """Scales a full size by --scale, but not below `least`."""
        return max(least, round(full * self.scale))

    @asynccontextmanager
    async def deploy(self, config, *commands, env=None):
        """Runs a fleet on an empty Redis. By default it has one replica of each service."""
        namespace = f"bench{uuid.uuid4().hex[:4]}"
        file = self.directory / f"{namespace}.yaml"
        file.write_text(json.dumps(config))
        path = os.pathsep.join(filter(None, [str(HOME), os.environ.get("PYTHONPATH")]))
        env = {"HANDRAIL_NAMESPACE": namespace, "PYTHONPATH": path, **(env or {})}
        urls = self.servers.amqp_url, self.servers.redis_url
        await self.store.flushall()
        with Fleet(file, self.directory / namespace, *urls, env) as fleet:
            try:
                async with session() as http:
                    deployment = Deployment(fleet, self.servers, http)
                    await deployment.launch(*commands or ("intake", "worker", "intervention"))
                    yield deployment
            finally:
                fleet.kill()
                self.recorder.watch(lambda _: False)

    async def redis_bytes(self):
        """Sums the size of every key. `used_memory` would count buffers and Lua's garbage too."""
        total, cursor = 0, None
        while cursor != 0:
            cursor, keys = await self.store.scan(cursor or 0, count=2000)
            pipeline = self.store.pipeline(transaction=False)
            for key in keys:
                pipeline.memory_usage(key, samples=0)
            total += sum(filter(None, await pipeline.execute()))
        return total

    async def redis_at_rest(self):
        """Waits for any rewrite of Redis's file, so that its cost is not charged to later work."""
        while (await self.store.info("persistence"))["aof_rewrite_in_progress"]:  # noqa: ASYNC110
            await asyncio.sleep(0.1)


async def run(cases, directory, servers, address, scale):
    async with Recorder() as recorder, redis.from_url(servers.redis_url) as store:
        bench = Bench(directory, servers, store, address, recorder, scale)
        targets_header()
        for case in cases:
            began = time.monotonic()
            await case(bench)
            click.echo(f"({case.__name__} took {time.monotonic() - began:.0f} s)", err=True)


def command(about, *cases):
    """Returns a command that runs cases. A case is an async function that takes a Bench."""
    by_name = {case.__name__.replace("_", "-"): case for case in cases}

    @click.command(help=f"{about}\n\nBy default it runs every case.")
    @click.argument("names", nargs=-1, type=click.Choice(list(by_name)))
    @click.option("--scale", default=1.0, help="The share of the full sizes to run.")
    def main(names, scale):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # Cases open thousands of sockets.
        with (
            tempfile.TemporaryDirectory() as scratch,
            world(directory := Path(scratch)) as address,
            local_servers(directory / "servers") as servers,
        ):
            chosen = [by_name[name] for name in names or by_name]
            uvloop.run(run(chosen, directory, servers, address, scale))

    return main
