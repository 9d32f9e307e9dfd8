"""Drives and measures a fleet of real processes."""

import asyncio

from prometheus_client.parser import text_string_to_metric_families

from harness import printer
from harness.callers import AmqpCaller, HttpCaller, expect, run_concurrently
from harness.usage import Usage, megabytes
from harness.workload import ANSWER


def sample(page, name):
    """Returns one metric from a `/metrics` page, summed over its labels."""
    families = text_string_to_metric_families(page)
    return sum(s.value for family in families for s in family.samples if s.name == name)


class Deployment:
    def __init__(self, fleet, servers, http):
        self.fleet, self._http, self.replicas = fleet, http, {}
        self._pids = {"redis": servers.redis.pid, "rabbitmq": servers.rabbit.pid}

    async def launch(self, *commands):
        """Starts a replica for each command, such as `worker --concurrency 5`."""
        started = []
        for service, *flags in map(str.split, commands):
            name = f"{service}{len(self.replicas)}" if service in self.replicas else service
            self.replicas[name] = self.fleet.launch(service, *flags)
            started.append(self.replicas[name])
        for replica in started:
            await asyncio.to_thread(replica.wait_until_ready)

    def caller(self, service="intake", tenant="default"):
        return HttpCaller(self._http, self.replicas[service].url, self.fleet.key(tenant))

    def amqp(self):
        env = self.fleet.env
        return AmqpCaller.connect(env["HANDRAIL_AMQP_URL"], env["HANDRAIL_NAMESPACE"])

    def usage(self, with_caller=False):
        services = {name: replica.process.pid for name, replica in self.replicas.items()}
        return Usage(services | self._pids, with_caller)

    def megabytes(self, service="worker"):
        return megabytes(self.replicas[service].process.pid)

    async def metric(self, name, service="worker"):
        return sample((await self.caller(service).get("/metrics")).decode(), name)

    async def measure(self, items, action, concurrency=100, with_caller=False):
        """Runs `action` on every item, and returns the Usage. Its `times` has each duration."""
        with self.usage(with_caller) as usage:
            usage.times = await run_concurrently(items, action, concurrency)
        return usage

    async def succeed(self, task, output=ANSWER, tenant="default"):
        view = await self.caller(tenant=tenant).run(task)
        expect((view["status"], view["output"]), ("succeeded", output), view)

    async def park(self, task):
        view = await self.caller().run(task)
        expect((view["status"], len(view["requests"])), ("waiting", 1), view)
        return view

    async def yardstick(self, count, concurrency=100):
        return await self.measure(
            range(count), lambda n: self.succeed(printer.task(n)), concurrency
        )

    async def drain(self, count, on_poll=None):
        """Waits until the worker has finished `count` tasks, and awaits `on_poll` meanwhile."""
        async with asyncio.timeout(240):
            while await self.metric("handrail_tasks_finished_total") < count:
                if on_poll:
                    await on_poll()
                await asyncio.sleep(0.2)

    async def expect_outputs(self, count, tenant="default"):
        """Checks that the tenant has `count` tasks, each with the yardstick's answer."""
        outputs, cursor = [], ""
        while cursor is not None:
            page = await self.caller(tenant=tenant).get(f"/v1/tasks?limit=500&cursor={cursor}")
            outputs += [view["output"] for view in page["tasks"]]
            cursor = page.get("next")
        expect((len(outputs), set(outputs)), (count, {ANSWER}))
