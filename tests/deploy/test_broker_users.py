"""Tests the users of infra/rabbitmq.conf on a real broker, and the Node publisher's logins."""

import asyncio
import json
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import aio_pika
import jsonschema
import pytest
from aio_pika.exceptions import AMQPError, ProbableAuthenticationError
from yarl import URL

from handrail.dev.servers import RabbitServer, RedisServer
from support.rig import ACME
from support.world import calls, says

ROOT = Path(__file__).parents[2]
VARIABLES = {"handrail": "RABBITMQ", "submitter": "SUBMITTER", "approver": "APPROVER"}
MESSAGE = aio_pika.Message(b"{}")


class ShippedRabbit(RabbitServer):
    def _write_configuration(self):
        super()._write_configuration()
        shipped = (ROOT / "infra/rabbitmq.conf").read_text()
        listener = f"listeners.tcp.default = 127.0.0.1:{URL(self.url).port}\n"
        self._write("rabbitmq.conf", shipped + listener)

    def _environment(self, install):
        passwords = {f"{name}_PASSWORD": self._passwords[user] for user, name in VARIABLES.items()}
        return super()._environment(install) | passwords


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    if os.environ.get("HANDRAIL_RABBITMQ_SERVER"):
        pytest.skip(
            "needs RabbitMQ 4.2, which infra/rabbitmq.conf is written for: "
            "unset HANDRAIL_RABBITMQ_SERVER, and the tests install it unless one is on PATH"
        )
    directory = tmp_path_factory.mktemp("users")
    rabbit = ShippedRabbit(directory / "rabbit", users=VARIABLES)
    redis = RedisServer(directory / "redis", f"include {ROOT / 'infra/redis.conf'}")
    try:
        rabbit.start()
        redis.start()
        yield SimpleNamespace(rabbit=rabbit, amqp_url=rabbit.url, redis_url=redis.url)
    finally:
        rabbit.kill()
        redis.kill()


@pytest.fixture
async def fleet(rig, world):
    world.script(calls("pay"), says("退款已完成。"))
    rig.namespace = "handrail"
    tenants = {"acme": ACME | {"amqp_users": ["submitter", "approver"]}}
    await rig.start(rig.tool("pay", "critical"), tenants=tenants)


@pytest.fixture(scope="module")
def publisher(tmp_path_factory):
    if not shutil.which("npm") and not os.environ.get("CI"):
        pytest.skip("needs node and npm on PATH: `apt-get install npm` or `brew install node`")
    directory = tmp_path_factory.mktemp("node")
    for name in ("package.json", "publish.js"):
        shutil.copy(ROOT / "examples/publishers/node" / name, directory)
    subprocess.run(["npm", "install", "--no-audit", "--prefer-offline"], cwd=directory, check=True)
    return ["node", directory / "publish.js"]


async def test_a_submitter_submits_and_only_an_approver_approves(rig, world, fleet, publisher):
    def publish(user, exchange, body):
        env = os.environ | {"AMQP_URL": rig.servers.rabbit.url_for(user)}
        command = [*publisher, exchange, json.dumps(body)]
        return asyncio.to_thread(
            subprocess.run, command, env=env, capture_output=True, text=True, timeout=100
        )

    def reply(result, schema, code=0):
        assert result.returncode == code, result.stderr
        contract = json.loads((ROOT / f"contracts/schemas/{schema}.json").read_text())
        jsonschema.validate(body := json.loads(result.stdout), contract)
        return body

    approver = await rig.amqp("approver")
    waiting_events = await approver.subscribe("acme.agent.waiting")
    task = {"task_id": "t", "agent": "agent", "input": "请退款"}
    submitting = asyncio.create_task(publish("submitter", "tasks", task))
    (request,) = (await approver.reply(waiting_events))["requests"]
    approval = {"task_id": "t", "intervention_type": "confirm", "decision": "approve"}
    approval |= {"request_id": request["request_id"], "approver_id": "alice"}

    refused = await publish("submitter", "interventions", approval)
    assert (refused.returncode, world.called) == (1, [])
    assert "ACCESS_REFUSED" in refused.stderr
    assert reply(await publish("approver", "interventions", approval), "verdict")["applied"]
    assert reply(await submitting, "task_view")["output"] == "退款已完成。"
    assert world.called == ["pay"]
    rejected = await publish("submitter", "tasks", {"agent": "nobody", "input": "Go."})
    assert "nobody" in json.dumps(reply(rejected, "rejected_task", 1))


async def publish_to(channel, exchange, key=""):
    await (await channel.get_exchange(exchange, ensure=False)).publish(MESSAGE, key)


async def subscribe_to(channel, exchange):
    await (await channel.declare_queue(exclusive=True)).bind(exchange, "#")


async def take_from(channel, queue):
    await (await channel.get_queue(queue, ensure=False)).get(fail=False)


async def dead_letter_to(channel, exchange):
    await channel.declare_queue(exclusive=True, arguments={"x-dead-letter-exchange": exchange})


async def test_neither_user_reaches_the_others_exchange_or_anyones_messages(rig, fleet):
    for user, own, other in (
        ("submitter", "handrail.tasks", "handrail.interventions"),
        ("approver", "handrail.interventions", "handrail.tasks"),
    ):
        forbidden = [
            (publish_to, other),
            (publish_to, "", other),
            (publish_to, "handrail.events"),
            (dead_letter_to, other),
            (dead_letter_to, ""),
            (subscribe_to, own),
            (take_from, own),
            (take_from, "handrail.rejected"),
            *[(subscribe_to, "handrail.events")] * (user == "submitter"),
        ]
        for attempt, *arguments in forbidden:
            with pytest.raises(AMQPError, match="ACCESS_REFUSED"):
                await attempt((await rig.amqp(user)).channel, *arguments)


async def test_a_reply_is_not_sent_to_one_of_handrails_own_queues(rig, fleet):
    await rig.intervention.stop()  # A message that reaches the interventions queue now stays there.
    submitter = await rig.amqp("submitter")
    await submitter.send("tasks", {}, reply_to="handrail.interventions")
    await submitter.ask("tasks", {})
    await rig.intake.stop()
    queue = await (await rig.amqp()).channel.get_queue("handrail.interventions")
    assert await queue.get(fail=False) is None


async def test_there_is_no_guest(servers):
    with pytest.raises(ProbableAuthenticationError):
        await aio_pika.connect(URL(servers.amqp_url).with_user("guest").with_password("guest"))
