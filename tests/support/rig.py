"""Runs a Handrail fleet for one test, in a namespace of its own on real Redis and RabbitMQ.

Services run inside the test's process, because that is quick. A test that sends signals to a
replica starts it with `Rig.spawn`.
"""

import asyncio
import json
import sys
import textwrap
import uuid
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

import aio_pika
import httpx

import handrail
from handrail.bus import Broker
from handrail.config import load
from handrail.dev.fleet import Fleet
from handrail.dev.processes import free_port
from handrail.engine.context import AppContext, ServiceSettings
from handrail.intake import Intake
from handrail.intervention import InterventionService
from handrail.sdk.fields import millis
from handrail.service.lifecycle import serve
from handrail.worker import Worker
from support.amqp import AmqpCaller
from support.leftovers import find_leftovers
from support.servers import redis_client
from support.stored import Stored
from support.waiting import until

# The default tenant `acme` has one application key and three operators.
KEYS = {
    "app": "app-key-0123456789",
    "alice": "alice-key-0123456789",
    "bob": "bob-key-0123456789",
    "carol": "carol-key-0123456789",
}
ACME = {
    "api_keys": [KEYS["app"]],
    "operators": {name: {"api_key": KEYS[name]} for name in ("alice", "bob", "carol")},
}


def key_of(who):
    """Returns the API key for a name in KEYS. Other text is padded to the minimum key length."""
    return KEYS.get(who) or who.ljust(16, "~")


def _with_valid_keys(part, is_key=False):
    """Applies `key_of` to each API key in a config, so that a test can write a key as "other"."""
    if isinstance(part, dict):
        names = ("api_keys", "api_key", "key" if is_key else None)
        return {name: _with_valid_keys(value, name in names) for name, value in part.items()}
    if isinstance(part, list):
        return [_with_valid_keys(item, is_key) for item in part]
    return key_of(part) if is_key and isinstance(part, str) and "${" not in part else part


@dataclass
class InProcessReplica:
    """A replica that runs as an asyncio task in the test's process."""

    port: int
    stopping: asyncio.Event
    task: asyncio.Task

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    async def stop(self):
        self.stopping.set()
        await self.task


class Rig:
    """Configures, starts and drives one test's fleet, and stops it at exit.

    The defaults keep tests short: the tenant is `acme`, the agent is `agent`, the task id is `t`,
    and the operator is `alice`. A `who` parameter is a name in KEYS or an API key.
    """

    def __init__(self, servers, world, directory, lease="10s"):
        self.servers, self.world, self.directory, self.lease = servers, world, directory, lease
        self.namespace = f"test{uuid.uuid4().hex[:10]}"
        self.config = directory / "handrail.yaml"
        self.ports = {"intake": free_port(), "intervention": free_port()}
        self.urls = {name: f"http://127.0.0.1:{port}" for name, port in self.ports.items()}
        self._exits = AsyncExitStack()
        self._clients = {}
        self.apps = []

    async def __aenter__(self):
        self.http = await self._exits.enter_async_context(
            httpx.AsyncClient(verify=False, timeout=60)
        )
        self.redis = await self._exits.enter_async_context(redis_client(self.servers.redis_url))
        self.stored = Stored(self.redis, self.key)
        return self

    async def __aexit__(self, *_):
        await self._exits.aclose()
        # Delete the queues: RabbitMQ 3.10 reserves file handles for each, and hangs without any.
        broker = Broker(self.servers.amqp_url, self.namespace)
        with suppress(aio_pika.exceptions.AMQPError, OSError):  # The broker may be stopped.
            async with asyncio.timeout(10), await broker.connect("test cleanup") as connection:
                channel = await connection.channel()
                for queue in ("tasks", "interventions", "rejected", "work"):
                    await channel.queue_delete(broker.name(queue))

    def tool(self, name, level="write", **settings):
        """Returns `{name: definition}` for an HTTP tool that `world` serves. Combine with `|`.

        The tool accepts any arguments. `undo`, `guard` and `reconcile` each take the name of
        another of the world's tools, as in `rig.tool("hold", undo="release")`.
        """
        http = {"url": f"{self.world.url}/tools/{name}", **settings.pop("http", {})}
        for role in ("undo", "guard", "reconcile"):
            if role in settings:
                settings[role] = {"http": {"url": f"{self.world.url}/tools/{settings[role]}"}}
        return {name: {"http": http, "level": level, **settings}}

    def configure(self, tools=None, *, agent=None, model=None, python=None, **sections):
        """Writes and loads a `handrail.yaml` with one agent, which has all of `tools`.

        `agent` and `model` add settings to the default agent and model. `python` is the source of
        a module to import, which becomes `self.module`. `sections` replace top-level sections.
        """
        config = {
            "models": {
                "default": {"kind": "openai", "url": f"{self.world.url}/v1", **(model or {})}
            },
            "tools": tools or {},
            "agents": {
                "agent": {"instructions": "Help.", "tools": list(tools or ()), **(agent or {})}
            },
            "tenants": {"acme": ACME},
        }
        if python:
            name = f"user_{uuid.uuid4().hex}"
            (self.directory / f"{name}.py").write_text(textwrap.dedent(python))
            config["imports"] = [name]
        config |= sections
        self.config.write_text(
            json.dumps(config | {"tenants": _with_valid_keys(config["tenants"])})
        )
        self.project = load(self.config)
        self.module = sys.modules[name] if python else None

    async def start(self, *args, workers=1, **kwargs):
        """Calls `configure`, and then runs all three services in this process."""
        self.configure(*args, **kwargs)
        names = ["intake", "intervention", *["worker"] * workers]
        self.intake, self.intervention, *self.workers = [await self.run(name) for name in names]

    async def run(self, service, concurrency=100, grace=0):
        """Starts one replica in this process with the current configuration, and returns it."""
        servers, port = self.servers, self.ports.get(service) or free_port()
        settings = ServiceSettings(
            servers.amqp_url, servers.redis_url, self.namespace, millis(self.lease)
        )
        app, stopping = AppContext(self.project, settings), asyncio.Event()
        self.apps.append(app)
        built = {
            "intake": Intake,
            "intervention": InterventionService,
            "worker": lambda app: Worker(app, concurrency, grace),
        }[service](app)
        replica = InProcessReplica(
            port, stopping, asyncio.create_task(serve(built, "127.0.0.1", port, stopping))
        )
        self._exits.push_async_callback(replica.stop)
        await until(
            lambda: replica.task.result() if replica.task.done() else self.is_ready(replica)
        )
        return replica

    async def reconfigure(self, *args, **kwargs):
        """Calls `configure`, and makes the in-process replicas adopt the result at once."""
        self.configure(*args, **kwargs)
        for app in self.apps:
            await app.reload(self.project)

    async def spawn(self, service, *flags):
        """Starts one replica as a separate process, and returns it once it is ready.

        The replica's `.process` has `.pid`, `.kill()` and `.stop()`.
        """
        return await asyncio.to_thread(self.launch(service, *flags).wait_until_ready)

    def launch(self, service, *flags):
        """Starts a replica as `spawn` does, but does not wait until it is ready."""
        env = {"HANDRAIL_NAMESPACE": self.namespace, "HANDRAIL_LEASE": self.lease}
        fleet = Fleet(
            self.config,
            self.directory / uuid.uuid4().hex,
            self.servers.amqp_url,
            self.servers.redis_url,
            env,
        )
        replica = fleet.launch(service, *flags, port=self.ports.get(service))
        self._exits.callback(replica.process.kill)
        return replica

    async def is_ready(self, replica):
        try:
            return (await self.http.get(f"{replica.url}/readyz")).is_success
        except httpx.TransportError:
            return False

    def client(self, who="alice"):
        """Returns an `AsyncClient` that is authenticated as `who`."""
        if who not in self._clients:
            self._clients[who] = handrail.AsyncClient(
                self.urls["intake"], key_of(who), intervention_url=self.urls["intervention"]
            )
            self._exits.push_async_callback(self._clients[who].close)
        return self._clients[who]

    async def submit(self, input="Go.", agent="agent", task_id="t", **options):
        """Submits a task, and returns its view once it has ended or needs a person."""
        view = await self.client("app").submit(agent, input, task_id=task_id, wait=30, **options)
        assert view.at_rest, view
        return view

    async def enqueue(self, names, who="app", agent="agent", **options):
        """Submits one task for each name, without waiting. A name is both id and input."""
        for name in map(str, names):
            await self.client(who).submit(agent, name, task_id=name, **options)

    async def parked(self, count, who="app"):
        """Waits until exactly `count` tasks have a `waiting_for`. Returns them, oldest first."""

        async def exactly_count_wait():
            views = [view for view in await self.tasks("waiting", who) if view.waiting_for]
            return len(views) == count and views[::-1]

        return await until(exactly_count_wait)

    async def at_rest(self, task_id="t"):
        """Returns the task's view once the task has ended or needs a person."""
        view = await self.client().get(task_id, wait=30)
        assert view.at_rest, view
        return view

    async def reaches(self, *statuses, task_id="t"):
        """Returns the task's view once it has one of these statuses."""

        async def view_in_status():
            view = await self.client().get(task_id)
            return view.status in statuses and view

        return await until(view_in_status)

    async def events(self, *types, task_id="t"):
        """Returns the task's events of these types, or all of them, as dicts."""
        return [e for e in await self.client().events(task_id) if not types or e["type"] in types]

    def key(self, name):
        """Returns the full Redis key for a name in this rig's namespace."""
        return f"{self.namespace}:{{{self.namespace}}}:{name}"

    async def outbox_is_empty(self):
        return not await self.redis.exists(self.key("outbox"))

    async def leftovers(self):
        """Lists what Redis should no longer hold, such as a finished task's lease."""
        return await find_leftovers(self.redis, self.key)

    async def request(self, method, path, who="app", headers=None, **options):
        """Sends a plain HTTP request to intake, and returns the response."""
        headers = {"Authorization": f"Bearer {key_of(who)}", **(headers or {})}
        url = self.urls["intake"] + path
        return await self.http.request(method, url, headers=headers, **options)

    async def tasks(self, status=None, who="app"):
        """Returns the views of the tenant's tasks from all pages, newest first."""
        views, cursor = [], None
        while True:
            page = await self.client(who).tasks(status, limit=500, cursor=cursor)
            views += page.tasks
            if (cursor := page.next) is None:
                return views

    async def all_succeed(self, count, who="app", timeout=30):
        """Waits until `count` tasks have succeeded, and asserts that the tenant has no others."""

        async def all_have_succeeded():
            return await self.stored.count("succeeded", tenant) >= count

        tenant = (await until(lambda: self.tasks(who=who)))[0].tenant
        await until(all_have_succeeded, timeout)
        assert [view.status for view in await self.tasks(who=who)] == ["succeeded"] * count

    async def metric(self, replica, sample):
        """Returns the value of a Prometheus sample, named with its labels, or 0 if absent."""
        lines = (await self.http.get(f"{replica.url}/metrics")).text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"{sample} "))

    async def amqp(self, user=None):
        """Returns an `AmqpCaller` that is logged in as this RabbitMQ user, or the fleet's."""
        url = self.servers.rabbit.url_for(user) if user else self.servers.amqp_url
        connection = await self._exits.enter_async_context(await aio_pika.connect(url))
        return await AmqpCaller(await connection.channel(), self.namespace, user, connection).open()
