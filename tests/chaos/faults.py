"""Defines every kind of fault.

A fault is a coroutine function of the run, a random generator and the victim replica, if any.
It returns when the fault is over, and returns False if the fault could not be brought about.
"""

import asyncio
import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from shutil import rmtree

from chaos.fleet import write_order
from chaos.launcher import POINTS
from chaos.poison import EXIT_CODE
from chaos.project import TOOLS
from handrail.dev import programs
from handrail.dev.processes import LOOPBACK, poll

SERVICES = ("intake", "worker", "intervention")
# This many seconds exceed a write's deadline plus its timeout, and the timeout of a Redis command.
LONG_PAUSE = 7


@dataclass(frozen=True)
class Fault:
    """One kind of fault, with how often it is drawn and what it is injected into."""

    weight: float
    victim: str  # A service's name, "" for any replica, or "redis", "broker", "outside" or "task".
    inject: Callable
    fatal: bool = False  # True if it ends the victim's process. Steady replicas are then exempt.


def _duration(run, rng):
    """Picks a fault's length: under a lease, over a lease, or until others settle the writes."""
    return rng.choice([run.lease / 4, run.lease + 1, LONG_PAUSE])


@asynccontextmanager
async def _awaiting_restart(replica):
    """Waits, at the end of the block, until the supervisor has restarted the replica."""
    process = replica.process
    yield
    while replica.process is process:  # noqa: ASYNC110
        await asyncio.sleep(0.02)


async def kill(run, rng, replica):
    async with _awaiting_restart(replica):
        replica.signal(signal.SIGKILL)


async def freeze(run, rng, replica, seconds=None):
    replica.signal(signal.SIGSTOP)
    await asyncio.sleep(seconds or _duration(run, rng))
    replica.signal(signal.SIGCONT)


async def rolling_restart(run, rng, replica):
    """Starts a replacement, and then stops the old process with SIGTERM."""
    old = replica.process
    replica.launch()
    try:
        await replica.until_it_answers("/healthz")
        was_alive = old.alive
        code = await asyncio.to_thread(old.stop)
    finally:
        old.kill()
    if was_alive and code not in (0, EXIT_CODE):
        problem = f"{replica.name} exited with {code} on SIGTERM: {old.tail(8)}"
        run.add_violation("services_stay_up", problem)


async def _signal_at(run, replica, point, signal_number):
    """Orders the replica to signal itself at a crash point. Returns True if it did so in time."""
    write_order(order := replica.order(point), signal_number.name)
    deadline = time.monotonic() + 90
    while order.exists() and time.monotonic() < deadline and run.under_load:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    try:
        order.unlink()
    except FileNotFoundError:
        return True
    return False


async def crash_at(point, run, rng, replica):
    if reached := await _signal_at(run, replica, point, signal.SIGKILL):
        await asyncio.sleep(0.1)  # This gives the supervisor time to notice the death.
    return reached


async def freeze_at(point, run, rng, replica):
    point = point or rng.choice([n for n, p in POINTS.items() if p.service == replica.service])
    if reached := await _signal_at(run, replica, point, signal.SIGSTOP):
        await asyncio.sleep(LONG_PAUSE)
        replica.signal(signal.SIGCONT)
    return reached


async def skew_clock(run, rng, replica):
    """Sets the replica's clock wrong. The skew survives restarts, until this fault recurs."""
    write_order(replica.order("clock"), rng.choice([-86_400, -3600, -30, 0, 30, 3600, 86_400]))
    replica.signal(signal.SIGUSR1)


async def partition(server, run, rng, replica):
    """Holds back all traffic between the replica and a server for a while."""
    proxy = replica.proxies[server]
    proxy.connected.clear()
    await asyncio.sleep(_duration(run, rng))
    if rng.random() < 0.5:  # Without a cut, the bytes that were held back arrive late.
        proxy.cut()
    proxy.connected.set()


async def degrade(server, setting, value, run, rng, replica):
    """Sets the proxy's `delay` or `lost_replies` for two seconds."""
    setattr(replica.proxies[server], setting, value)
    await asyncio.sleep(2)
    setattr(replica.proxies[server], setting, 0)


async def restart(name, run, rng, _):
    server = getattr(run.servers, name)
    await asyncio.to_thread(rng.choice([server.kill, server.kill, server.stop]))
    await asyncio.sleep(rng.choice([0, run.lease + 1]))
    await asyncio.to_thread(server.start)


async def fail_over(cut_off, run, rng, _):
    """Kills the primary, after it has taken writes for `cut_off` seconds without replicating."""
    group = run.servers.group
    primary, replicas = group.primary, group.replicas
    if cut_off:
        for replica in replicas:
            replica.ask("CONFIG", "SET", "masterauth", "wrong")
        primary.ask("CLIENT", "KILL", "TYPE", "replica")
        await asyncio.sleep(cut_off)
    await asyncio.to_thread(primary.kill)
    for replica in replicas:
        replica.ask("CONFIG", "SET", "masterauth", primary.password)
    assert await asyncio.to_thread(poll, lambda: group.primary is not primary, 120)
    # Restart it as a Redis replica. Otherwise it would be a second primary for about ten seconds.
    with (primary.directory / "redis.conf").open("a") as conf:
        print("replicaof", LOOPBACK, group.primary.port, file=conf)
    await asyncio.to_thread(primary.start)
    await asyncio.to_thread(group.wait_until_healthy)


async def flush_scripts(run, rng, _):
    await run.redis.script_flush()


async def fill_redis(run, rng, _):
    """Lowers Redis's memory limit, until either intake pushes back or Redis refuses all writes."""
    used = (await run.redis.info("memory"))["used_memory"]
    await run.redis.config_set("maxmemory", int(used * rng.choice([1.1, 0.9])))
    await asyncio.sleep(2)
    await run.redis.config_set("maxmemory", 0)


async def lose_broker_data(run, rng, _):
    rabbit = run.servers.rabbit
    await asyncio.to_thread(rabbit.kill)
    rmtree(rabbit.directory / "data")
    await asyncio.to_thread(rabbit.start)
    await run.callers.amqp.note_loss()


async def delete_queue(run, rng, _):
    await run.callers.amqp.delete(queue := rng.choice(["work", "tasks", "interventions"]))
    if queue != "work":
        await run.callers.amqp.note_loss()


async def memory_alarm(run, rng, _):
    """Raises RabbitMQ's memory alarm, which blocks publishers, for three seconds."""
    install = programs.find_rabbitmq()
    script = """
        Call = fun(M, F, A) -> erpc:call(handrail@localhost, M, F, A) end,
        Mark = fun(Share) -> Call(vm_memory_monitor, set_vm_memory_high_watermark, [Share]) end,
        Mark(1.0e-6), timer:sleep(3000), Alarms = Call(rabbit_alarm, get_alarms, []),
        Mark(0.6), [_ | _] = Alarms, halt().
    """
    command = [install.erl, "-noinput", "-sname", f"chaos{os.getpid()}@localhost", "-eval", script]
    env = run.servers.rabbit._environment(install)
    await asyncio.to_thread(subprocess.run, command, env=env, check=True, capture_output=True)


async def outage(names, run, rng, _):
    """Takes the model or one tool down for up to three seconds."""
    run.ledger.down.add(name := rng.choice(names))
    await asyncio.sleep(rng.uniform(0.5, 3))
    run.ledger.down.discard(name)


async def poison(run, rng, _):
    """Runs a task whose tool kills each worker that calls it."""
    await run.run_task(steps=("poison",), abort_at=None, conversation=None)


def _network_faults(server, name):
    injections = {
        "partition from": partial(partition, server),
        "delay to": partial(degrade, server, "delay", 0.3),
        "dropped replies from": partial(degrade, server, "lost_replies", 0.3),
    }
    return {f"{kind} {name}": Fault(40, "", inject) for kind, inject in injections.items()}


# The weights add up to about 1,000, so each is roughly a count per thousand faults.
FAULTS = {
    **{
        f"SIGKILL of {s}": Fault(w, s, kill, True)
        for s, w in zip(SERVICES, (25, 70, 25), strict=True)
    },
    **{f"SIGSTOP of {s}": Fault(w, s, freeze) for s, w in zip(SERVICES, (20, 50, 20), strict=True)},
    **{
        f"SIGTERM of {s}": Fault(w, s, rolling_restart, True)
        for s, w in zip(SERVICES, (15, 50, 15), strict=True)
    },
    **{f"crash {n}": Fault(11, p.service, partial(crash_at, n), True) for n, p in POINTS.items()},
    "SIGSTOP at a named point": Fault(45, "", partial(freeze_at, None)),
    "SIGSTOP as a write connects": Fault(10, "worker", partial(freeze_at, "as a write connects")),
    "skewed clock": Fault(50, "", skew_clock),
    **_network_faults("redis", "Redis"),
    **_network_faults("amqp", "RabbitMQ"),
    "Redis restart": Fault(25, "redis", partial(restart, "redis")),
    "flushed scripts": Fault(30, "redis", flush_scripts),
    "full Redis": Fault(15, "redis", fill_redis),
    "broker restart": Fault(12, "broker", partial(restart, "rabbit")),
    "lost broker data": Fault(6, "broker", lose_broker_data),
    "deleted queue": Fault(20, "broker", delete_queue),
    "broker memory alarm": Fault(12, "broker", memory_alarm),
    "model outage": Fault(20, "outside", partial(outage, ["model"])),
    "tool outage": Fault(40, "outside", partial(outage, list(TOOLS))),
    "task that kills its workers": Fault(8, "task", poison),
}
FAILOVERS = {
    "failover": Fault(100, "redis", partial(fail_over, 0)),
    "failover after a second cut off": Fault(100, "redis", partial(fail_over, 1)),
}
ALL = FAULTS | FAILOVERS


def schedule(rng, count, names):
    """Returns `count` kinds of fault, shuffled: each kind once if they fit, and more by weight."""
    kinds = rng.sample(names, min(count, len(names)))
    kinds += rng.choices(names, [ALL[name].weight for name in names], k=count - len(kinds))
    rng.shuffle(kinds)
    return kinds


def under_sentinel():
    """Returns the kinds of fault for Sentinel, which has neither a single Redis nor a proxy."""
    kept = (name for name, f in FAULTS.items() if f.victim != "redis" and "Redis" not in name)
    return [*FAILOVERS, *kept]
