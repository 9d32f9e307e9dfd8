"""Starts real Redis and RabbitMQ servers for the tests.

They run in containers if Docker is available, and otherwise as local processes, as for
`handrail dev`. To test other builds, set HANDRAIL_REDIS_SERVER and HANDRAIL_RABBITMQ_SERVER.
"""

import os
import secrets
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from urllib.parse import quote

import docker
import tenacity
from redis.asyncio import Redis, Sentinel
from testcontainers.core.container import DockerContainer
from testcontainers.core.docker_client import DockerClient

from handrail.dev.processes import LOOPBACK, StackError, free_port
from handrail.dev.programs import RABBITMQ, REDIS
from handrail.dev.server_config import rabbit_files, redis_conf
from handrail.dev.servers import RABBIT_USER, local_servers, rabbit_answers, redis_answers
from handrail.store.redis.address import RedisAddress


@contextmanager
def real_servers(directory, rabbit_settings=None, users=()):
    """Runs both servers, with a RabbitMQ login for each of `users`.

    Yields an object with `redis_url` and `amqp_url`. Its `redis` and `rabbit` each have `stop()`,
    `kill()` and `start()`.
    """
    has_custom_build = any(os.environ.get(program.variable) for program in (RABBITMQ, REDIS))
    if has_custom_build or not docker_answers():
        with local_servers(directory, rabbit_settings, users) as servers:
            yield servers
        return
    with ExitStack() as stack:
        servers = Containers(RedisContainer(), RabbitContainer(rabbit_settings or {}, users))
        stack.enter_context(servers.rabbit.container)
        stack.enter_context(servers.redis.container)
        servers.redis.wait()
        servers.rabbit.wait()
        yield servers


def redis_client(url):
    """Returns a plain redis-py async client for any Redis URL that Handrail accepts."""
    address = RedisAddress.parse(url)
    if not address.sentinels:
        return Redis(**address.primary)
    credentials = dict(address.sentinels[0])
    del credentials["host"], credentials["port"]
    hosts = [(sentinel["host"], sentinel["port"]) for sentinel in address.sentinels]
    return Sentinel(hosts, sentinel_kwargs=credentials, **address.primary).master_for(address.name)


def docker_answers():
    """Returns True if Docker runs on this machine. A remote engine's loopback is out of reach."""
    try:
        engine = DockerClient(timeout=5)
        with closing(engine.client):
            return engine.client.ping() and engine.host() in ("localhost", LOOPBACK)
    except (docker.errors.DockerException, OSError):
        return False


class _Container:
    """A server in Docker, with the same `start`, `stop` and `kill` as a local server."""

    def __init__(self, image, inner_port, files, command=None):
        self.port = free_port()
        self.container = DockerContainer(image, command=command)
        # The port is fixed so that it survives a restart. It is set directly because
        # with_bind_ports() cannot restrict it to loopback.
        self.container.ports[f"{inner_port}/tcp"] = (LOOPBACK, self.port)
        for path, text in files.items():
            self.container.with_copy_into_container(text.encode(), path)

    def start(self):
        self.container.get_wrapped_container().start()
        self.wait()

    def stop(self):
        self.container.get_wrapped_container().stop()

    def kill(self):
        # A timeout of 0 sends SIGKILL. Unlike Docker's kill(), stop() waits for the exit, and
        # accepts a container that has already stopped.
        self.container.get_wrapped_container().stop(timeout=0)

    def wait(self):
        """Blocks until the server answers. Raises StackError, with its log, if it never does."""
        inner = self.container.get_wrapped_container()

        def has_exited(_):
            inner.reload()
            return inner.status == "exited"

        try:
            tenacity.Retrying(
                retry=tenacity.retry_if_result(lambda answered: not answered),
                stop=tenacity.stop_any(tenacity.stop_after_delay(120), has_exited),
                wait=tenacity.wait_fixed(0.1),
            )(self.answers)
        except tenacity.RetryError:
            log = inner.logs(tail=20).decode(errors="replace")
            raise StackError(f"{self.container.image} did not start:\n{log}") from None


class RedisContainer(_Container):
    def __init__(self):
        password = secrets.token_hex(16)
        # Binding every interface is safe, because the host publishes the port on loopback only.
        files = {"/etc/redis.conf": redis_conf("0.0.0.0", 6379, password)}
        super().__init__("redis:8", 6379, files, command="redis-server /etc/redis.conf")
        self.url = f"redis://:{password}@{LOOPBACK}:{self.port}/0"

    def answers(self):
        return redis_answers(self.url)


class RabbitContainer(_Container):
    def __init__(self, settings, users):
        self._passwords = {user: secrets.token_hex(16) for user in (RABBIT_USER, *users)}
        settings = {"load_definitions": "/etc/rabbitmq/definitions.json", **settings}
        files = rabbit_files(self._passwords, settings)
        super().__init__("rabbitmq:4.2", 5672, {f"/etc/rabbitmq/{n}": t for n, t in files.items()})
        self.url = self.url_for(RABBIT_USER)

    def url_for(self, user):
        return f"amqp://{quote(user, safe='')}:{self._passwords[user]}@{LOOPBACK}:{self.port}/"

    def kill(self):
        # Flush first, as RabbitServer.kill does. A quorum queue that was declared in the last
        # second is not yet on disk.
        if self.answers():
            self.container.exec(["rabbitmqctl", "eval", "[dets:sync(T) || T <- dets:all()]."])
        super().kill()

    def answers(self):
        return rabbit_answers(self.port)


@dataclass(frozen=True)
class Containers:
    redis: RedisContainer
    rabbit: RabbitContainer

    @property
    def redis_url(self):
        return self.redis.url

    @property
    def amqp_url(self):
        return self.rabbit.url
