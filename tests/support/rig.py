"""A Handrail fleet for one test, in a namespace of its own on real servers.

Services run inside the test's process, which is quick, unless a test needs to signal one.
"""

import asyncio
import json
import sys
import textwrap
import uuid
from collections import Counter
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

import aio_pika
import httpx
from pamqp.commands import Basic

import handrail
from handrail.api.responses import FINAL_STATUSES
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
from support.servers import redis_client
from support.stored import Stored
from support.waiting import until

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
    """`who` is a name in KEYS, or a key, which is padded if it is too short to be accepted."""
    return KEYS.get(who) or who.ljust(16, "~")


def with_long_keys(part, is_key=False):
    """So that a test's tenants may have keys as short as `"other"`."""
    if isinstance(part, dict):
        names = ("api_keys", "api_key", "key" if is_key else None)
        return {name: with_long_keys(value, name in names) for name, value in part.items()}
    if isinstance(part, list):
        return [with_long_keys(item, is_key) for item in part]
    return key_of(part) if is_key and isinstance(part, str) and "${" not in part else part


@dataclass
class InProcess:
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
        # RabbitMQ 3.10 sets file handles aside for each queue, and hangs once it has none left.
        broker = Broker(self.servers.amqp_url, self.namespace)
        with suppress(aio_pika.exceptions.AMQPError, OSError):  # A test may have stopped it.
            async with asyncio.timeout(10), await broker.connect("tidying") as connection:
                channel = await connection.channel()
                for queue in ("tasks", "interventions", "rejected", "work"):
                    await channel.queue_delete(broker.name(queue))

    def tool(self, name, level="write", **settings):
        """The definition of a tool that the world serves, and that takes any arguments."""
        http = {"url": f"{self.world.url}/tools/{name}", **settings.pop("http", {})}
        for role in ("undo", "guard", "reconcile"):
            if role in settings:
                settings[role] = {"http": {"url": f"{self.world.url}/tools/{settings[role]}"}}
        return {name: {"http": http, "level": level, **settings}}

    def configure(self, tools=None, *, agent=None, model=None, python=None, **sections):
        """Write a configuration whose agent `agent` has all of `tools`. `python` is a module."""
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
        self.config.write_text(json.dumps(config | {"tenants": with_long_keys(config["tenants"])}))
        self.project = load(self.config)
        self.module = sys.modules[name] if python else None

    async def start(self, *args, workers=1, **kwargs):
        """Configure, then run all three services."""
        self.configure(*args, **kwargs)
        names = ["intake", "intervention", *["worker"] * workers]
        self.intake, self.intervention, *self.workers = [await self.run(name) for name in names]

    async def run(self, service, concurrency=100, grace=0):
        """One replica in this process, with the configuration as it is now."""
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
        replica = InProcess(
            port, stopping, asyncio.create_task(serve(built, "127.0.0.1", port, stopping))
        )
        self._exits.push_async_callback(replica.stop)
        await until(
            lambda: replica.task.result() if replica.task.done() else self.is_ready(replica)
        )
        return replica

    async def reconfigure(self, *args, **kwargs):
        """Configure, and have this process's replicas adopt that before they notice the file."""
        self.configure(*args, **kwargs)
        for app in self.apps:
            await app.reload(self.project)

    async def spawn(self, service, *flags):
        """One replica as a process of its own: `.process` has `.pid`, `.kill()` and `.stop()`."""
        return await asyncio.to_thread(self.launch(service, *flags).wait_until_ready)

    def launch(self, service, *flags):
        """`spawn`, without waiting for the replica to be ready."""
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
        """`who` is a name in KEYS, or a key."""
        if who not in self._clients:
            self._clients[who] = handrail.AsyncClient(
                self.urls["intake"], key_of(who), intervention_url=self.urls["intervention"]
            )
            self._exits.push_async_callback(self._clients[who].close)
        return self._clients[who]

    async def submit(self, input="Go.", agent="agent", task_id="t", **options):
        """Submit a task, and wait until it ends or needs a person."""
        view = await self.client("app").submit(agent, input, task_id=task_id, wait=30, **options)
        assert view.at_rest, view
        return view

    async def enqueue(self, names, who="app", agent="agent", **options):
        """Submit a task for each name, in order, and wait for none."""
        for name in map(str, names):
            await self.client(who).submit(agent, name, task_id=name, **options)

    async def parked(self, count, who="app"):
        """The tasks that wait for a limit, oldest first, once there are exactly so many."""

        async def so_many_wait():
            views = [view for view in await self.tasks("waiting", who) if view.waiting_for]
            return len(views) == count and views[::-1]

        return await until(so_many_wait)

    async def at_rest(self, task_id="t"):
        view = await self.client().get(task_id, wait=30)
        assert view.at_rest, view
        return view

    async def reaches(self, *statuses, task_id="t"):
        async def view_in_status():
            view = await self.client().get(task_id)
            return view.status in statuses and view

        return await until(view_in_status)

    async def events(self, *types, task_id="t"):
        return [e for e in await self.client().events(task_id) if not types or e["type"] in types]

    def key(self, name):
        return f"{self.namespace}:{{{self.namespace}}}:{name}"

    async def outbox_is_empty(self):
        return not await self.redis.exists(self.key("outbox"))

    async def leftovers(self):
        """Lists what Redis should no longer hold, such as a finished task's lease."""
        keys = [key.decode() for key in await self.redis.keys(self.key("*"))]

        def named(*kinds):
            return [key for key in keys if key.startswith(tuple(map(self.key, kinds)))]

        found, finished, leases = named("letters", "outbox", "errand"), set(), Counter()
        pipeline = self.redis.pipeline()
        for key in named("task:"):
            pipeline.hmget(key, "status", "lease")
        for key, (status, lease) in zip(named("task:"), await pipeline.execute(), strict=True):
            ref = key.removeprefix(self.key("task:")).encode()
            if status.decode() in FINAL_STATUSES:
                finished.add(ref)
            elif lease:
                leases[ref.partition(b":")[0]] += 1
            if lease and ref in finished:
                found.append(("lease", ref))
        for key in named("due", "ready:", "suspects", "line:", "called:"):
            found += [(key, ref) for ref in await self.redis.zrange(key, 0, -1) if ref in finished]
        for key in named("lane:"):
            found += [(key, ref) for ref in await self.redis.lrange(key, 0, -1) if ref in finished]
        for key in named("holders:", "lined:"):
            refs = (member.partition(b" ")[0] for member in await self.redis.smembers(key))
            found += [(key, ref) for ref in refs if ref in finished]
        found += [
            k for k in named("holds:") if k.removeprefix(self.key("holds:")).encode() in finished
        ]
        for key in () if named("holds:") else named("budget:"):
            found += [(key, n) for n in await self.redis.hmget(key, "reserved") if int(n or 0)]
        running = await self.redis.hgetall(self.key("running"))
        return found + [("running", t, n) for t, n in running.items() if int(n) != leases[t]]

    async def request(self, method, path, who="app", headers=None, **options):
        """A plain HTTP request to intake."""
        headers = {"Authorization": f"Bearer {key_of(who)}", **(headers or {})}
        url = self.urls["intake"] + path
        return await self.http.request(method, url, headers=headers, **options)

    async def tasks(self, status=None, who="app"):
        """Every page of the listing."""
        views, cursor = [], None
        while True:
            page = await self.client(who).tasks(status, limit=500, cursor=cursor)
            views += page.tasks
            if (cursor := page.next) is None:
                return views

    async def all_succeed(self, count, who="app", timeout=30):
        async def all_have_succeeded():
            return await self.stored.count("succeeded", tenant) >= count

        tenant = (await until(lambda: self.tasks(who=who)))[0].tenant
        await until(all_have_succeeded, timeout)
        assert [view.status for view in await self.tasks(who=who)] == ["succeeded"] * count

    async def metric(self, replica, sample):
        lines = (await self.http.get(f"{replica.url}/metrics")).text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"{sample} "))

    async def amqp(self, user=None):
        url = self.servers.rabbit.url_for(user) if user else self.servers.amqp_url
        connection = await self._exits.enter_async_context(await aio_pika.connect(url))
        return await AmqpCaller(await connection.channel(), self.namespace, user, connection).open()


class WithoutId(Basic.Properties):
    def marshal(self):
        return Basic.Properties(reply_to=self.reply_to, delivery_mode=2).marshal()


class AmqpCaller:
    """An upstream system, with a reply queue of its own."""

    def __init__(self, channel, namespace, user, connection=None):
        self.channel, self.namespace, self.user = channel, namespace, user
        self.connection = connection

    async def open(self):
        self.replies = await self.channel.declare_queue(exclusive=True)
        return self

    async def send(self, entrance, body, **properties):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        properties = {"reply_to": self.replies.name, "user_id": self.user} | properties
        exchange = await self.channel.get_exchange(f"{self.namespace}.{entrance}")
        await exchange.publish(aio_pika.Message(data, **properties), "any.key")

    async def send_without_id(self, entrance, body):
        """As most clients do. aio-pika gives every message a `message_id`."""
        channel = await self.channel.get_underlay_channel()
        await channel.basic_publish(
            json.dumps(body).encode(),
            exchange=f"{self.namespace}.{entrance}",
            properties=WithoutId(reply_to=self.replies.name),
        )

    async def consumers(self, queue):
        """How many a queue has. Asking about a missing one costs a channel, so not this one's."""
        with suppress(aio_pika.exceptions.ChannelClosed):
            async with self.connection.channel() as channel:
                return (await channel.get_queue(queue)).declaration_result.consumer_count
        return 0

    async def take(self, queue=None):
        return await until(lambda: (queue or self.replies).get(no_ack=True, fail=False))

    async def reply(self, queue=None):
        return json.loads((await self.take(queue)).body)

    async def ask(self, entrance, body, **properties):
        await self.send(entrance, body, **properties)
        return await self.reply()

    async def subscribe(self, topic):
        queue = await self.channel.declare_queue(exclusive=True)
        await queue.bind(f"{self.namespace}.events", topic)
        return queue

    async def rejected(self):
        queue = await self.channel.get_queue(f"{self.namespace}.rejected")
        return await until(lambda: queue.get(no_ack=True, fail=False))
