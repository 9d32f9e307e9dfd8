"""A Redis primary, its replicas and their sentinels, all real and on loopback."""

from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import redis

from handrail.dev.processes import LOOPBACK, poll
from handrail.dev.servers import RedisServer

NAME = "tasks"
PASSWORD = "shared-by-the-group"
DURABLE = ("appendonly yes", "appendfsync always", 'save ""')


class Member(RedisServer):
    """Has `kill()`, `stop()`, `start()`, `pid` and `port`. It restarts in the role it last had."""

    mode = ()

    def __init__(self, directory, *settings):
        super().__init__(directory, *settings)
        self.password = PASSWORD

    def ask(self, *words):
        with redis.Redis.from_url(self.url, socket_timeout=5, decode_responses=True) as client:
            return client.execute_command(*words)

    def _launch(self):
        # Sentinel keeps roles, and its own memory, by rewriting these files.
        if not (conf := self.directory / "redis.conf").exists():
            conf.write_text(self.configuration())
        self._run(conf, *self.mode)

    def configuration(self):
        lines = [f"bind {LOOPBACK}", f"port {self.port}", f"requirepass {PASSWORD}", *self.settings]
        return "\n".join(lines) + "\n"


class Sentinel(Member):
    mode = ("--sentinel",)


class Group:
    def __init__(self, nodes, sentinels):
        self.nodes, self.sentinels = nodes, sentinels
        hosts = ",".join(f"{LOOPBACK}:{sentinel.port}" for sentinel in sentinels)
        self.url = f"redis+sentinel://:{PASSWORD}@{hosts}/{NAME}"

    @property
    def primary(self):
        """According to the first sentinel that is alive."""
        sentinel = next(sentinel for sentinel in self.sentinels if sentinel.alive)
        _, port = sentinel.ask("SENTINEL", "GET-MASTER-ADDR-BY-NAME", NAME)
        return next(node for node in self.nodes if node.port == int(port))

    @property
    def replicas(self):
        primary = self.primary
        return [node for node in self.nodes if node is not primary]

    def fail_over(self):
        """Have the sentinels replace a primary that is alive, and return the new one."""
        former = self.primary

        def replaced():
            if self.primary is not former:
                return True
            with suppress(redis.ResponseError):  # One is under way, or no replica is fit yet.
                self.sentinels[0].ask("SENTINEL", "FAILOVER", NAME)
            return False

        assert poll(replaced, 60)
        return self.primary

    def settle(self):
        """Wait until the group, with every member alive, could survive the loss of its primary."""

        def whole():
            following = self.primary.ask("INFO", "replication")
            replicas = [v for v in following.values() if isinstance(v, dict) and "state" in v]
            states = [sentinel.ask("SENTINEL", "MASTER", NAME) for sentinel in self.sentinels]
            return [r["state"] for r in replicas] == ["online"] * (len(self.nodes) - 1) and all(
                int(state["num-slaves"]) == len(replicas)
                and int(state["num-other-sentinels"]) == len(self.sentinels) - 1
                for state in states
            )

        assert poll(whole, 60)

    def with_broker(self, servers, options=""):
        """What a Rig takes as `servers`: their broker, and this group as its Redis."""
        url = f"{self.url}?{options}" if options else self.url
        return SimpleNamespace(rabbit=servers.rabbit, amqp_url=servers.amqp_url, redis_url=url)


def monitoring(port, quorum, down_after=2000):
    return (
        f"sentinel monitor {NAME} {LOOPBACK} {port} {quorum}",
        f"sentinel auth-pass {NAME} {PASSWORD}",
        f"sentinel down-after-milliseconds {NAME} {down_after}",
        f"sentinel failover-timeout {NAME} {2 * down_after}",
    )


@contextmanager
def redis_group(directory, replicas=2, sentinels=3, down_after=2000, settings=()):
    """`down_after` is how many milliseconds of silence make the sentinels replace the primary."""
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
        # A sentinel that finds no replica at first looks again only ten seconds later.
        assert poll(lambda: all(n.ask("INFO")["master_link_status"] == "up" for n in others), 60)
        watching = monitoring(first.port, sentinels // 2 + 1, down_after)
        watchers = [
            start(Sentinel(directory / f"sentinel{n}", *watching)) for n in range(sentinels)
        ]
        group = Group([first, *others], watchers)
        group.settle()
        yield group
