"""Runs a private Redis and RabbitMQ on loopback, with random passwords and one data directory."""

import json
import os
import secrets
import socket
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import filelock
import redis

from handrail.dev import programs
from handrail.dev.files import private_directory, write_private
from handrail.dev.processes import (
    LOOPBACK,
    Process,
    StackError,
    accepts_connections,
    free_port,
    poll,
)
from handrail.dev.server_config import rabbit_files, redis_conf

RABBIT_USER = "handrail"


def redis_answers(url: str) -> bool:
    """Returns True once Redis answers, which it does after it has loaded its data."""
    try:
        with redis.Redis.from_url(url, socket_timeout=1) as client:
            return bool(client.ping())
    except (redis.ConnectionError, redis.TimeoutError):
        return False


def rabbit_answers(port: int) -> bool:
    """Returns True once RabbitMQ speaks AMQP, which is the last step of its boot."""
    try:
        with socket.create_connection((LOOPBACK, port), timeout=1) as connection:
            connection.sendall(b"AMQP\x00\x00\x09\x01")
            return connection.recv(1) == b"\x01"
    except OSError:
        return False


class _Server(ABC):
    """Runs a server that keeps its data, ports and passwords in `directory`."""

    def __init__(self, directory: Path, ports: Iterable[str], passwords: Iterable[str]) -> None:
        self.directory = private_directory(directory)
        self._processes: list[Process] = []  # In starting order; the server itself is last.
        file = self.directory / "server.json"
        saved = json.loads(file.read_text()) if file.exists() else {"ports": {}, "passwords": {}}
        self._ports = {name: free_port(saved["ports"].get(name)) for name in ports}
        self._passwords: dict[str, str] = {
            **{name: secrets.token_hex(16) for name in passwords},
            **saved["passwords"],
        }
        self._write(file.name, json.dumps({"ports": self._ports, "passwords": self._passwords}))

    @property
    def alive(self) -> bool:
        return bool(self._processes) and self._processes[-1].alive

    @property
    def pid(self) -> int:
        if not self._processes:
            raise StackError(f"The server in {self.directory} is not running.")
        return self._processes[-1].pid

    def require_alive(self) -> None:
        self._processes[-1].require_alive()

    def start(self) -> None:
        """Starts the server unless it is running, and returns once clients can connect."""
        _start_together(self)

    def stop(self) -> None:
        with ExitStack() as stack:
            for process in self._processes:
                stack.callback(process.stop)
            self._processes = []

    def kill(self) -> None:
        while self._processes:
            self._processes.pop().kill()

    @abstractmethod
    def _launch(self) -> None: ...

    @abstractmethod
    def _is_ready(self) -> bool: ...

    def _write(self, name: str, text: str) -> None:
        write_private(self.directory / name, text)


class RedisServer(_Server):
    """Runs Redis. `settings` are extra lines of redis.conf, which override the defaults."""

    def __init__(self, directory: Path, *settings: str) -> None:
        super().__init__(directory, ports=["redis"], passwords=["default"])
        self.port = self._ports["redis"]
        self.password = self._passwords["default"]
        self.settings = list(settings)

    @property
    def url(self) -> str:
        return f"redis://:{self.password}@{LOOPBACK}:{self.port}/0"

    def _launch(self) -> None:
        conf = redis_conf(LOOPBACK, self.port, self.password)
        self._write("redis.conf", conf + "".join(f"{line}\n" for line in self.settings))
        self._run(self.directory / "redis.conf")

    def _run(self, *arguments: str | Path) -> None:
        command = [programs.find(programs.REDIS), *arguments]
        log = self.directory / "redis.log"
        # Redis will not start under a locale that is not installed.
        self._processes.append(Process(command, log=log, env={"LC_ALL": "C"}, cwd=self.directory))

    def _is_ready(self) -> bool:
        return redis_answers(self.url)


class RabbitServer(_Server):
    """Runs RabbitMQ. Each of the `users` gets full access to the default vhost.

    `settings` are extra entries for rabbitmq.conf. They may also include `channel_tick_interval`,
    which is how often RabbitMQ checks `consumer_timeout`. Both of these values are in milliseconds.
    """

    def __init__(
        self, directory: Path, settings: Mapping[str, str] | None = None, users: Iterable[str] = ()
    ) -> None:
        super().__init__(directory, ["amqp", "distribution", "epmd"], [RABBIT_USER, *users])
        self._settings = dict(settings or {})

    @property
    def url(self) -> str:
        return self.url_for(RABBIT_USER)

    def url_for(self, user: str) -> str:
        login = f"{quote(user, safe='')}:{self._passwords[user]}"
        return f"amqp://{login}@{LOOPBACK}:{self._ports['amqp']}/"

    def kill(self) -> None:
        # Wait until RabbitMQ has saved its registry of quorum queues, which it does a second after
        # a queue is declared. If it is killed sooner, that queue loses even confirmed messages and
        # refuses new ones.
        try:
            poll(lambda: not self.alive or self._queue_registry_is_saved(), timeout=3)
        finally:
            super().kill()

    def _queue_registry_is_saved(self) -> bool:
        # Bytes 8 to 11 of a DETS file are zero while it has unsaved changes.
        registries = self.directory.glob("data/*/quorum/*/names.dets")
        return all(registry.read_bytes()[8:12] != bytes(4) for registry in registries)

    def _launch(self) -> None:
        install = programs.find_rabbitmq()
        self._write_configuration()
        env = self._environment(install)

        def run(name: str, *command: str | Path) -> Process:
            log = self.directory / f"{name}.log"
            self._processes.append(
                Process(command, name=name, log=log, env=env, inherit_env=False, cwd=self.directory)
            )
            return self._processes[-1]

        # epmd, Erlang's port mapper, is started here as a child. Otherwise Erlang would start it as
        # a daemon, which would outlive the local stack.
        run("epmd", install.epmd).wait_until(self._epmd_is_ready, "accept connections")
        run(
            "rabbitmq",
            install.erl,
            *("-noinput", "-boot", "start_sasl", "-s", "rabbit", "boot"),
            *("+W", "w", "+pc", "unicode"),
            *("-syslog", "logger", "[]", "-syslog", "syslog_error_logger", "false"),
            *("-kernel", "prevent_overlapping_partitions", "false"),
        )

    def _write_configuration(self) -> None:
        settings = {
            "listeners.tcp.default": f"{LOOPBACK}:{self._ports['amqp']}",
            # The path is relative, because rabbitmq.conf's syntax cannot express every path.
            "load_definitions": "definitions.json",
            **self._settings,
        }
        for name, text in rabbit_files(self._passwords, settings).items():
            self._write(name, text)
        self._write(".erlang.cookie", secrets.token_hex(16))

    def _environment(self, install: programs.RabbitInstall) -> dict[str, str]:
        """Returns RabbitMQ's whole environment, which leaves out the user's RabbitMQ settings."""
        return {
            "PATH": f"{install.erl.parent}:{os.environ.get('PATH', os.defpath)}",
            "HOME": str(self.directory),
            "ERL_LIBS": str(install.plugins),
            "ERL_EPMD_ADDRESS": LOOPBACK,
            "ERL_EPMD_PORT": str(self._ports["epmd"]),
            "ERL_CRASH_DUMP_SECONDS": "0",
            # Unlike command-line flags, these also apply to the short-lived nodes that RabbitMQ
            # starts. The `+sbwt` flags stop Erlang's busy-waiting from taking CPU from the workers.
            "ERL_AFLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1} "
            "+fnu +sbwt none +sbwtdcpu none +sbwtdio none",
            # RabbitMQ stores its data by node name, so the name must not change with the host name.
            "RABBITMQ_NODENAME": "handrail@localhost",
            "RABBITMQ_DIST_PORT": str(self._ports["distribution"]),
            "RABBITMQ_LOGS": "-",
            "RABBITMQ_LOG_BASE": str(self.directory),
            "RABBITMQ_MNESIA_BASE": str(self.directory / "data"),
            "RABBITMQ_PLUGINS_DIR": str(install.plugins),
            "RABBITMQ_CONF_ENV_FILE": str(self.directory / "absent"),
            "RABBITMQ_CONFIG_FILES": str(self.directory / "absent"),
            "RABBITMQ_CONFIG_FILE": str(self.directory / "rabbitmq.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self.directory / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.directory / "enabled_plugins"),
        }

    def _epmd_is_ready(self) -> bool:
        return accepts_connections(self._ports["epmd"])

    def _is_ready(self) -> bool:
        return rabbit_answers(self._ports["amqp"])


@dataclass(frozen=True)
class Servers:
    redis: RedisServer
    rabbit: RabbitServer

    @property
    def redis_url(self) -> str:
        return self.redis.url

    @property
    def amqp_url(self) -> str:
        return self.rabbit.url


@contextmanager
def local_servers(
    directory: Path, rabbit_settings: Mapping[str, str] | None = None, users: Iterable[str] = ()
) -> Iterator[Servers]:
    """Runs both servers on the data in `directory`, which is kept afterwards."""
    directory = private_directory(directory)
    with ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(directory / "servers.lock", blocking=False))
        except filelock.Timeout:
            raise StackError(
                f"{directory} is in use by another local stack. "
                "Stop that one, or choose another directory."
            ) from None
        servers = Servers(
            RedisServer(directory / "redis"),
            RabbitServer(directory / "rabbitmq", rabbit_settings, users),
        )
        stack.callback(servers.redis.stop)
        stack.callback(servers.rabbit.stop)
        _start_together(servers.rabbit, servers.redis)
        yield servers


def _start_together(*servers: _Server) -> None:
    """Starts the stopped servers in parallel and waits for all. On failure, kills those started."""
    with ExitStack() as on_failure:
        for server in servers:
            if not server.alive:
                server.kill()  # A server that crashed can leave processes such as epmd behind.
                on_failure.callback(server.kill)
                server._launch()
        for server in servers:
            server._processes[-1].wait_until(server._is_ready, "accept connections", timeout=120)
        on_failure.pop_all()
