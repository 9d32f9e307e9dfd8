"""Runs the three services as child processes, on a Redis and RabbitMQ that are already running."""

import secrets
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Self

import httpx

from handrail.dev.processes import LOOPBACK, Process, StackError, free_port
from handrail.engine.auth import tenant_dev_key


@dataclass(frozen=True)
class Replica:
    """Holds one running service process and its HTTP port."""

    process: Process
    port: int

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK}:{self.port}"

    def get(self, path: str) -> httpx.Response:
        return httpx.get(self.url + path, trust_env=False, verify=False)

    def is_ready(self) -> bool:
        try:
            return self.get("/readyz").is_success
        except httpx.TransportError:
            return False

    def wait_until_ready(self) -> Self:
        self.process.wait_until(self.is_ready, "become ready")
        return self


def console_link(url: str, dev_key: str) -> str:
    """Returns a sign-in link for the console. It works once, so it is safer to print than a key."""
    headers = {"Authorization": f"Bearer {dev_key}"}
    try:
        reply = httpx.post(f"{url}/ticket", headers=headers, trust_env=False, timeout=30)
        return f"{url}/sign-in?ticket={reply.raise_for_status().json()['ticket']}"
    except httpx.HTTPError as error:
        raise StackError(f"the console at {url} gave no link: {error}") from None


class Fleet:
    """Starts replicas of the services, and stops them all when its `with` block ends."""

    def __init__(
        self,
        config: Path,
        logs: Path,
        amqp_url: str,
        redis_url: str,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._logs = logs
        self._log_numbers = count(1)
        self._exits = ExitStack()
        self._processes: list[Process] = []
        self.env = {
            "HANDRAIL_CONFIG": str(config.absolute()),
            "HANDRAIL_AMQP_URL": amqp_url,
            "HANDRAIL_REDIS_URL": redis_url,
            "HANDRAIL_DEV_KEY": secrets.token_hex(16),
            **(env or {}),
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    def kill(self) -> None:
        """Kills every replica at once, without draining."""
        for process in self._processes:
            process.kill()

    def key(self, tenant: str) -> str:
        """Returns a tenant's dev key, which can submit, read, and act as any approver."""
        return tenant_dev_key(self.env["HANDRAIL_DEV_KEY"], tenant)

    def launch(self, service: str, *flags: str, port: int | None = None) -> Replica:
        """Starts one replica, on `port` if that is free, and does not wait until it is ready."""
        port = free_port(port)
        command = [sys.executable, "-P", "-m", "handrail", service, "--port", str(port), *flags]
        log = self._logs / f"{service}-{next(self._log_numbers)}.log"
        process = Process(command, log=log, env=self.env, name=service, grace=30)
        self._processes.append(process)
        return Replica(self._exits.enter_context(process), port)
