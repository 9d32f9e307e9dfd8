"""The configuration files of the local Redis and RabbitMQ."""

import json
from collections.abc import Mapping

# rabbitmq.conf has no name for these and refuses to boot on an unknown one.
_ADVANCED_SETTINGS = {"channel_tick_interval"}


def redis_conf(address: str, port: int, password: str) -> str:
    """Every acknowledged write is on disk, and nothing is ever evicted."""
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
    """File contents by name. `settings` must point `load_definitions` at definitions.json."""
    # A node that loads definitions creates no guest user.
    definitions = {
        "vhosts": [{"name": "/"}],
        "users": [{"name": user, "password": word, "tags": ""} for user, word in passwords.items()],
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
