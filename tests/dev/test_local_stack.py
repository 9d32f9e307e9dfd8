"""Tests the local Redis and RabbitMQ, and the child processes and ports that they use."""

import asyncio
import ipaddress
import signal
import stat
import subprocess
import sys
from urllib.parse import urlsplit

import aio_pika
import psutil
import pytest
import rattler
import redis

from handrail.dev import programs
from handrail.dev.processes import Process, StackError, free_port, is_running, poll
from handrail.dev.servers import RedisServer, local_servers

SETTINGS = {"consumer_timeout": "300", "channel_tick_interval": "100"}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with local_servers(tmp_path_factory.mktemp("a stack"), SETTINGS, users=["ada"]) as servers:
        yield servers


def working_in(directory):
    """Returns every process whose working directory is under `directory`, whoever its parent is."""
    return [
        process
        for process in psutil.process_iter(["cwd"])
        if (process.info["cwd"] or "").startswith(str(directory)) and is_running(process)
    ]


def test_everything_listens_on_loopback_only(stack):
    listeners = [
        (process.name(), connection.laddr.ip)
        for process in working_in(stack.rabbit.directory.parent)
        for connection in process.net_connections()
        if not connection.raddr
    ]
    assert {name for name, _ in listeners} >= {"epmd", "beam.smp"}
    assert psutil.Process(stack.redis.pid).name() in dict(listeners)
    assert [(name, ip) for name, ip in listeners if not ipaddress.ip_address(ip).is_loopback] == []


async def test_data_and_passwords_are_private(stack):
    directory = stack.rabbit.directory.parent
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    command_lines = " ".join(word for p in working_in(directory) for word in p.cmdline())
    for url in (stack.redis_url, stack.amqp_url):
        assert urlsplit(url).password not in command_lines
    with pytest.raises(redis.AuthenticationError):
        redis.Redis("127.0.0.1", urlsplit(stack.redis_url).port, retry=None).ping()
    with pytest.raises(aio_pika.exceptions.AMQPConnectionError, match="ACCESS_REFUSED"):
        await aio_pika.connect(f"amqp://guest:guest@127.0.0.1:{urlsplit(stack.amqp_url).port}/")


async def test_settings_reach_the_broker(stack):
    async with await aio_pika.connect(stack.amqp_url) as connection:
        channel = await connection.channel()
        closed = asyncio.Queue()
        channel.close_callbacks.add(lambda _, reason: closed.put_nowait(reason))
        queue = await channel.declare_queue(exclusive=True)
        await queue.consume(asyncio.Queue().put)
        await channel.default_exchange.publish(aio_pika.Message(b"never acked"), queue.name)
        assert "timed out" in str(await asyncio.wait_for(closed.get(), 10))


def test_a_directory_in_use_is_refused(stack):
    directory = stack.redis.directory.parent
    with pytest.raises(StackError, match="in use by another"), local_servers(directory):
        pass
    assert stack.redis.alive and stack.rabbit.alive


async def test_killed_servers_come_back_with_their_data(stack):
    redis_url, amqp_url = stack.redis_url, stack.rabbit.url_for("ada")
    with redis.Redis.from_url(redis_url) as client:
        client.set("kept", "yes")
    async with await aio_pika.connect(amqp_url) as connection:
        channel = await connection.channel()
        await channel.declare_queue("kept", durable=True, arguments={"x-queue-type": "quorum"})
        message = aio_pika.Message(b"yes", user_id="ada", delivery_mode=2)
        await channel.default_exchange.publish(message, "kept")

    before = working_in(stack.rabbit.directory.parent)
    stack.redis.kill()
    stack.rabbit.kill()
    assert before and not any(map(is_running, before))
    stack.redis.start()
    stack.rabbit.start()

    with redis.Redis.from_url(redis_url) as client:
        assert client.get("kept") == b"yes"
    async with await aio_pika.connect(amqp_url) as connection:
        queue = await (await connection.channel()).get_queue("kept")
        message = await queue.get(no_ack=True)
        assert (message.body, message.user_id) == (b"yes", "ada")


def test_a_later_run_reopens_the_same_port_and_data(tmp_path, request):
    first = RedisServer(tmp_path)
    request.addfinalizer(first.kill)
    first.start()
    with redis.Redis.from_url(first.url) as client:
        client.set("kept", "yes")
    first.stop()

    second = RedisServer(tmp_path)
    request.addfinalizer(second.kill)
    second.start()
    with redis.Redis.from_url(first.url) as client:
        assert client.get("kept") == b"yes"


PARENT = """
import pathlib, signal, sys
from handrail.dev.servers import local_servers
signal.signal(signal.SIGINT, signal.default_int_handler)
with local_servers(pathlib.Path(sys.argv[1])):
    print("ready", flush=True)
    signal.pause()
"""


@pytest.mark.parametrize("ending", ["Ctrl-C while booting", "Ctrl-C twice", "SIGKILL"])
def test_nothing_is_left_behind(tmp_path, ending):
    data = tmp_path / "data"
    rabbit_log = data / "rabbitmq" / "rabbitmq.log"

    def broker_says(text):
        return lambda: rabbit_log.exists() and text in rabbit_log.read_text(errors="replace")

    with Process([sys.executable, "-c", PARENT, data], log=tmp_path / "parent.log") as parent:
        if ending == "Ctrl-C while booting":
            parent.wait_until(broker_says("Logging"), "begin booting")
        else:
            parent.wait_until(lambda: "ready" in parent.tail(), "boot")
        assert len(working_in(data)) >= 3
        send = psutil.Process(parent.pid).send_signal
        send(signal.SIGKILL if ending == "SIGKILL" else signal.SIGINT)
        if ending == "Ctrl-C twice":
            parent.wait_until(broker_says("SIGTERM"), "begin stopping")
            send(signal.SIGINT)
        parent.wait_until(lambda: not parent.alive, "exit")

    # After SIGKILL each server's watcher process kills it, which takes a moment.
    assert poll(lambda: not working_in(data), timeout=5), working_in(data)


def test_a_child_that_dies_is_reported_with_its_last_output(tmp_path):
    child = Process(["sh", "-c", "echo no such disk; exit 3"], log=tmp_path / "child.log")
    with child, pytest.raises(StackError, match=r"(?s)code 3.*no such disk"):
        child.wait_until(lambda: False, "start")


def test_a_child_that_ignores_sigterm_is_killed_with_its_children(tmp_path):
    command = ["sh", "-c", "trap '' TERM; sleep 60 & echo ready; wait"]
    with Process(command, log=tmp_path / "child.log", grace=0.1) as child:
        child.wait_until(lambda: "ready" in child.tail(), "start")
        [grandchild] = psutil.Process(child.pid).children()
        assert child.stop() == -signal.SIGKILL
        assert not is_running(grandchild)


def test_an_unsupported_platform_is_told_what_to_install(tmp_path, monkeypatch):
    channel = tmp_path / "empty-channel"
    (channel / "noarch").mkdir(parents=True)
    (channel / "noarch" / "repodata.json").write_text('{"packages": {}}')
    monkeypatch.setattr(programs, "CHANNEL", channel.as_uri())
    monkeypatch.setenv("HANDRAIL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("HANDRAIL_RABBITMQ_SERVER", raising=False)

    with pytest.raises(StackError) as refusal:
        programs.find_rabbitmq()

    assert f"no rabbitmq-server 4.2.* for {rattler.Subdir.current()}" in str(refusal.value)
    assert "Install RabbitMQ 4.2" in str(refusal.value)
    assert not programs.is_installed(programs.RABBITMQ)


def test_two_processes_are_never_given_the_same_port():
    picking = (
        "from handrail.dev.processes import free_port; print(*(free_port() for _ in range(400)))"
    )
    mine = {free_port() for _ in range(400)}
    theirs = set(map(int, subprocess.check_output([sys.executable, "-c", picking]).split()))
    assert len(mine | theirs) == 800
