"""Runs a real Redis primary, its Redis replicas and their sentinels on loopback."""

from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import redis

from handrail.dev.processes import LOOPBACK, poll
from handrail.dev.servers import RedisServer

NAME = "tasks"
PASSWORD = "shared-by-the-group"
DURABLE = ("appendonly yes", "appendfsync always", 'save ""')


class Member(RedisServer):
    """A Redis process in the group. After a restart it has the role that it last had."""

    mode = ()

    def __init__(self, directory, *settings):
        super().__init__(directory, *settings)
        self.password = PASSWORD

    def ask(self, *words):
        """Runs one Redis command, and returns the reply."""
        with redis.Redis.from_url(self.url, socket_timeout=5, decode_responses=True) as client:
            return client.execute_command(*words)

    def _launch(self):
        # Keep an existing file, because Sentinel stores roles and its own state by rewriting it.
        if not (conf := self.directory / "redis.conf").exists():
            conf.write_text(self.configuration())
        self._run(conf, *self.mode)

    def configuration(self):
        lines = [f"bind {LOOPBACK}", f"port {self.port}", f"requirepass {PASSWORD}", *self.settings]
        return "\n".join(lines) + "\n"


class Sentinel(Member):
    mode = ("--sentinel",)


class Group:
    """A primary and its Redis replicas (`nodes`), and the sentinels that monitor them."""

    def __init__(self, nodes, sentinels):
        self.nodes, self.sentinels = nodes, sentinels
        hosts = ",".join(f"{LOOPBACK}:{sentinel.port}" for sentinel in sentinels)
        self.url = f"redis+sentinel://:{PASSWORD}@{hosts}/{NAME}"

    @property
    def primary(self):
        """Returns the node that the first live sentinel regards as the primary."""
        sentinel = next(sentinel for sentinel in self.sentinels if sentinel.alive)
        _, port = sentinel.ask("SENTINEL", "GET-MASTER-ADDR-BY-NAME", NAME)
        return next(node for node in self.nodes if node.port == int(port))

    @property
    def replicas(self):
        primary = self.primary
        return [node for node in self.nodes if node is not primary]

    def fail_over(self):
        """Makes the sentinels replace a live primary, and returns the new one."""
        former = self.primary

        def replaced():
            if self.primary is not former:
                return True
            # Sentinel refuses while a failover is under way, or while no Redis replica is ready.
            with suppress(redis.ResponseError):
                self.sentinels[0].ask("SENTINEL", "FAILOVER", NAME)
            return False

        assert poll(replaced, 60)
        return self.primary

    def wait_until_healthy(self):
        """Waits until the group could survive losing its primary. All members must be running."""

        def is_healthy():
            following = self.primary.ask("INFO", "replication")
            replicas = [v for v in following.values() if isinstance(v, dict) and "state" in v]
            states = [sentinel.ask("SENTINEL", "MASTER", NAME) for sentinel in self.sentinels]
            return [r["state"] for r in replicas] == ["online"] * (len(self.nodes) - 1) and all(
                int(state["num-slaves"]) == len(replicas)
                and int(state["num-other-sentinels"]) == len(self.sentinels) - 1
                for state in states
            )

        assert poll(is_healthy, 60)

    def with_broker(self, servers, options=""):
        """Returns a `servers` for a `Rig`: this group as Redis, and the broker of `servers`."""
        url = f"{self.url}?{options}" if options else self.url
        return SimpleNamespace(rabbit=servers.rabbit, amqp_url=servers.amqp_url, redis_url=url)


def monitoring(port, quorum, down_after=2000):
    """Returns the configuration lines that make a sentinel monitor the primary on `port`."""
    return (
        f"sentinel monitor {NAME} {LOOPBACK} {port} {quorum}",
        f"sentinel auth-pass {NAME} {PASSWORD}",
        f"sentinel down-after-milliseconds {NAME} {down_after}",
        f"sentinel failover-timeout {NAME} {2 * down_after}",
    )


@contextmanager
def redis_group(directory, replicas=2, sentinels=3, down_after=2000, settings=()):
    """Runs a healthy `Group`. Its sentinels replace a primary silent for `down_after` ms."""
    settings = (*DURABLE, f"masterauth {PASSWORD}", "repl-diskless-sync-delay 0", *settings)
    with ExitStack() as stack:

        def start(member):
            stack.callback(member.kill)
            member.start()
            return member

        first = start(Member(directory / "node0", *settings))
        following = f"replicaof {LOOPBACK} {first.port}"
        others = [
            start(Member(directory / f"node{n + 1}", *settings, following)) for n in range(replicas)
        ]
        # Wait for replication first. A sentinel that finds no Redis replica when it starts takes
        # ten seconds to look again.
        assert poll(lambda: all(n.ask("INFO")["master_link_status"] == "up" for n in others), 60)
        watching = monitoring(first.port, sentinels // 2 + 1, down_after)
        watchers = [
            start(Sentinel(directory / f"sentinel{n}", *watching)) for n in range(sentinels)
        ]
        group = Group([first, *others], watchers)
        group.wait_until_healthy()
        yield group
