"""Builds the configuration files of the local Redis and RabbitMQ."""

import json
from collections.abc import Mapping

# These settings go in advanced.config. RabbitMQ refuses to boot if they are in rabbitmq.conf.
_ADVANCED_SETTINGS = {"channel_tick_interval"}


def redis_conf(address: str, port: int, password: str) -> str:
    """Returns a redis.conf that puts every acknowledged write on disk and evicts nothing."""
    return (
        f"bind {address}\n"
        f"port {port}\n"
        f"requirepass {password}\n"
        "appendonly yes\n"
        "appendfsync always\n"
        "maxmemory-policy noeviction\n"
        'save ""\n'
    )


def rabbit_files(passwords: Mapping[str, str], settings: Mapping[str, str]) -> dict[str, str]:
    """Returns the contents of RabbitMQ's configuration files, by file name.

    `settings` must point `load_definitions` at definitions.json.
    """
    # RabbitMQ creates no `guest` user when it loads definitions, so these are its only users.
    definitions = {
        "vhosts": [{"name": "/"}],
        "users": [
            {"name": user, "password": password, "tags": ""} for user, password in passwords.items()
        ],
        "permissions": [
            {"user": user, "vhost": "/", "configure": ".*", "write": ".*", "read": ".*"}
            for user in passwords
        ],
    }
    plain = [f"{k} = {v}\n" for k, v in settings.items() if k not in _ADVANCED_SETTINGS]
    advanced = [f"{{{k}, {v}}}" for k, v in settings.items() if k in _ADVANCED_SETTINGS]
    return {
        "rabbitmq.conf": "".join(plain),
        "advanced.config": f"[{{rabbit, [{', '.join(advanced)}]}}].\n",
        "definitions.json": json.dumps(definitions),
        "enabled_plugins": "[].\n",
    }
