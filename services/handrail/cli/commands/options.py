"""The settings that several commands share, as flags or from the environment."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
from click.core import ParameterSource

from handrail.cli.render.text import CommandError

if TYPE_CHECKING:
    from handrail.config import Project
    from handrail.engine.context import ServiceSettings

F = TypeVar("F", bound=Callable[..., Any])

MIN_LEASE_MS = 500


def combine(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    """Combines options into one decorator. The help lists them in this order."""

    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def setting(flag: str, default: object, help_text: str, **extra: Any) -> Callable[[F], F]:
    """Returns an option that the environment can set too: `--amqp-url` by HANDRAIL_AMQP_URL."""
    variable = "HANDRAIL_" + flag.upper().replace("-", "_")
    return click.option(
        f"--{flag}", default=default, envvar=variable, show_envvar=True, help=help_text, **extra
    )


def config_option(command: F) -> F:
    path = click.Path(path_type=Path)
    return setting("config", "handrail.yaml", "The configuration file.", type=path)(command)


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")
namespace_option = setting("namespace", "handrail", "The prefix of every queue, exchange and key.")
lease_option = setting("lease", "10s", "How long an unresponsive worker keeps its tasks.")

# Gives a command the keyword arguments that `read_settings` takes.
fleet_options = combine(
    setting("amqp-url", "amqp://127.0.0.1/", "RabbitMQ's URL."),
    setting("redis-url", "redis://127.0.0.1/", "Redis's URL."),
    namespace_option,
    lease_option,
    setting("dev-key", None, "", hidden=True),
)


def with_dev_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """Fills in unset settings from a running `handrail dev`, if neither server's URL was given.

    In that case the HANDRAIL_MODEL_* variables of `handrail dev` are also put into the environment.
    """
    from handrail.client.clients import find_dev_stack

    source = click.get_current_context().get_parameter_source
    unset = {name for name in settings if source(name) is ParameterSource.DEFAULT}
    if not ({"amqp_url", "redis_url"} <= unset and (dev := find_dev_stack())):
        return settings
    click.echo("Using the servers of `handrail dev`.", err=True)
    os.environ.update(dev.get("env", {}))
    return settings | {name: dev[name] for name in unset & dev.keys()}


def load_project(config: Path) -> "Project":
    from handrail.config import ConfigError, load

    try:
        return load(config)
    except ConfigError as error:
        raise CommandError(str(error)) from None


def read_settings(
    amqp_url: str, redis_url: str, namespace: str, lease: str, dev_key: str | None
) -> "ServiceSettings":
    """Validates the values of `fleet_options`. An error names the flag that is at fault."""
    from handrail.bus import address as amqp
    from handrail.engine.context import ServiceSettings
    from handrail.sdk.fields import millis, require_name
    from handrail.store.redis import address as redis

    amqp_url, redis_url = amqp_url.strip(), redis_url.strip()  # Secrets often end in a newline.
    flag = "--amqp-url"
    try:
        _require_tls_files(amqp.parse_url(amqp_url).query, amqp.TLS_FILES)
        flag = "--redis-url"
        _require_tls_files(redis.RedisAddress.parse(redis_url).primary, redis.TLS_FILES)
        flag = "--namespace"
        for part in namespace.split("."):
            require_name(part)
        flag = "--lease"
        if millis(lease) < MIN_LEASE_MS:
            raise ValueError(f"must be at least {MIN_LEASE_MS}ms")
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint=flag) from None
    return ServiceSettings(amqp_url, redis_url, namespace, millis(lease), dev_key)


def _require_tls_files(options: Mapping[str, Any], names: tuple[str, str, str]) -> None:
    """Raises ValueError unless the TLS files in a URL's options can be loaded.

    `names` are the options for the authority, the certificate and the key. Without this check,
    each attempt to connect would fail with an error that does not name the file.
    """
    import ssl

    authority, certificate, key = map(options.get, names)
    for name in names:
        if options.get(name) and not os.access(options[name], os.R_OK):
            raise ValueError(f"{name}: cannot read {options[name]}")
    if key and not certificate:
        raise ValueError(f"{names[2]} needs {names[1]}")
    context, requirement = (
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        f"{names[0]} must be PEM certificates",
    )
    try:
        if authority:
            context.load_verify_locations(authority)
        requirement = f"{names[1]} and {names[2]} must be a PEM certificate and its unencrypted key"
        if certificate:
            context.load_cert_chain(certificate, key, password="")
    except OSError:
        raise ValueError(requirement) from None
