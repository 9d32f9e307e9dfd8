"""The settings that several commands share, as flags or from the environment."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from handrail.config import Project
    from handrail.runtime.node import Settings

F = TypeVar("F", bound=Callable[..., Any])

SHORTEST_LEASE = 500


def setting(flag: str, default: object, about: str, **extra: Any) -> Callable[[F], F]:
    variable = "HANDRAIL_" + flag.upper().replace("-", "_")
    return click.option(
        f"--{flag}", default=default, envvar=variable, show_envvar=True, help=about, **extra
    )


def config_option(command: F) -> F:
    path = click.Path(path_type=Path)
    return setting("config", "handrail.yaml", "The configuration file.", type=path)(command)


def fleet_options(command: F) -> F:
    """Gives the keyword arguments of `read_settings`."""
    for flag, default, about in reversed(
        [
            ("amqp-url", "amqp://127.0.0.1/", "RabbitMQ."),
            ("redis-url", "redis://127.0.0.1/", "Redis."),
            ("namespace", "handrail", "The prefix of every queue, exchange and key."),
            ("lease", "10s", "How long a silent worker keeps its tasks."),
        ]
    ):
        command = setting(flag, default, about)(command)
    return setting("dev-key", None, "", hidden=True)(command)


def load_project(config: Path) -> "Project":
    from handrail.config import ConfigError, load

    try:
        return load(config)
    except ConfigError as error:
        raise click.ClickException(str(error)) from None


def read_settings(
    amqp_url: str, redis_url: str, namespace: str, lease: str, dev_key: str | None
) -> "Settings":
    from redis.asyncio.connection import parse_url
    from yarl import URL

    from handrail.runtime.node import Settings
    from handrail.sdk.fields import millis, require_name

    flag = "--amqp-url"
    try:
        if URL(amqp_url).scheme not in ("amqp", "amqps"):
            raise ValueError("must start with amqp:// or amqps://")
        flag = "--redis-url"
        parse_url(redis_url)
        flag = "--namespace"
        for part in namespace.split("."):
            require_name(part)
        flag = "--lease"
        if millis(lease) < SHORTEST_LEASE:
            raise ValueError(f"must be at least {SHORTEST_LEASE}ms")
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint=flag) from None
    return Settings(amqp_url, redis_url, namespace, millis(lease), dev_key)
