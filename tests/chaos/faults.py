"""Every kind of fault. Each returns once it is over, and False if it never came to pass."""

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

from chaos.launcher import POINTS
from chaos.poison import EXIT_CODE
from chaos.stack import give
from chaos.stories import TOOLS
from handrail.dev import programs
from handrail.dev.processes import LOOPBACK, poll

SERVICES = ("intake", "worker", "intervention")
LONGEST = 7  # Past a write's deadline and timeout, and past a round trip's to Redis.


@dataclass(frozen=True)
class Fault:
    weight: float
    victim: str  # A service, or redis, broker, outside or task.
    strike: Callable
    fatal: bool = False


def _span(run, dice):
    """Shorter than a lease, longer than one, or so long that others have settled the writes."""
    return dice.choice([run.lease / 4, run.lease + 1, LONGEST])


@asynccontextmanager
async def _replaced(replica):
    process = replica.process
    yield
    while replica.process is process:  # noqa: ASYNC110
        await asyncio.sleep(0.02)


async def kill(run, dice, replica):
    async with _replaced(replica):
        replica.signal(signal.SIGKILL)


async def freeze(run, dice, replica, seconds=None):
    replica.signal(signal.SIGSTOP)
    await asyncio.sleep(seconds or _span(run, dice))
    replica.signal(signal.SIGCONT)


async def roll(run, dice, replica):
    """Start the replacement, and then stop the old one."""
    old = replica.process
    replica.launch()
    try:
        await replica.until_it_answers("/healthz")
        was_alive = old.alive
        code = await asyncio.to_thread(old.stop)
    finally:
        old.kill()
    if was_alive and code not in (0, EXIT_CODE):
        run.violate("services_stay_up", f"{replica.name} met SIGTERM with {code}: {old.tail(8)}")


async def _reaches(run, replica, point, number):
    give(order := replica.order(point), number.name)
    deadline = time.monotonic() + 90
    while order.exists() and time.monotonic() < deadline and run.loaded:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    try:
        order.unlink()
    except FileNotFoundError:
        return True
    return False


async def crash_at(point, run, dice, replica):
    if reached := await _reaches(run, replica, point, signal.SIGKILL):
        await asyncio.sleep(0.1)  # For the supervisor to notice.
    return reached


async def freeze_at(point, run, dice, replica):
    point = point or dice.choice([n for n, p in POINTS.items() if p.service == replica.service])
    if reached := await _reaches(run, replica, point, signal.SIGSTOP):
        await asyncio.sleep(LONGEST)
        replica.signal(signal.SIGCONT)
    return reached


async def skew(run, dice, replica):
    """The clock stays wrong, through restarts too, until the next of these."""
    give(replica.order("clock"), dice.choice([-86_400, -3600, -30, 0, 30, 3600, 86_400]))
    replica.signal(signal.SIGUSR1)


async def partition(server, run, dice, replica):
    wire = replica.wires[server]
    wire.joined.clear()
    await asyncio.sleep(_span(run, dice))
    if dice.random() < 0.5:  # Otherwise what was sent arrives after all, however late.
        wire.cut()
    wire.joined.set()


async def degrade(server, setting, value, run, dice, replica):
    setattr(replica.wires[server], setting, value)
    await asyncio.sleep(2)
    setattr(replica.wires[server], setting, 0)


async def restart(name, run, dice, _):
    server = getattr(run.servers, name)
    await asyncio.to_thread(dice.choice([server.kill, server.kill, server.stop]))
    await asyncio.sleep(dice.choice([0, run.lease + 1]))
    await asyncio.to_thread(server.start)


async def fail_over(cut_off, run, dice, _):
    """The primary dies, after taking writes for `cut_off` seconds that no replica gets."""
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
    # As a replica at once. Left to itself, it would be a second primary for some ten seconds.
    with (primary.directory / "redis.conf").open("a") as conf:
        print("replicaof", LOOPBACK, group.primary.port, file=conf)
    await asyncio.to_thread(primary.start)
    await asyncio.to_thread(group.wait_until_healthy)


async def flush_scripts(run, dice, _):
    await run.redis.script_flush()


async def fill_redis(run, dice, _):
    """So full that intake pushes back, or so full that Redis refuses every write."""
    used = (await run.redis.info("memory"))["used_memory"]
    await run.redis.config_set("maxmemory", int(used * dice.choice([1.1, 0.9])))
    await asyncio.sleep(2)
    await run.redis.config_set("maxmemory", 0)


async def lose_broker_data(run, dice, _):
    rabbit = run.servers.rabbit
    await asyncio.to_thread(rabbit.kill)
    rmtree(rabbit.directory / "data")
    await asyncio.to_thread(rabbit.start)
    await run.people.amqp.note_loss()


async def delete_queue(run, dice, _):
    await run.people.amqp.delete(queue := dice.choice(["work", "tasks", "interventions"]))
    if queue != "work":
        await run.people.amqp.note_loss()


async def memory_alarm(run, dice, _):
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


async def outage(names, run, dice, _):
    run.ledger.down.add(name := dice.choice(names))
    await asyncio.sleep(dice.uniform(0.5, 3))
    run.ledger.down.discard(name)


async def poison(run, dice, _):
    await run.play(steps=("poison",), abort_at=None, conversation=None)


def _network(server, name):
    strikes = {
        "partition from": partial(partition, server),
        "delay to": partial(degrade, server, "delay", 0.3),
        "dropped replies from": partial(degrade, server, "lost_replies", 0.3),
    }
    return {f"{kind} {name}": Fault(40, "", strike) for kind, strike in strikes.items()}


# Weights are how many of each there are in about a thousand.
FAULTS = {
    **{
        f"SIGKILL of {s}": Fault(w, s, kill, True)
        for s, w in zip(SERVICES, (25, 70, 25), strict=True)
    },
    **{f"SIGSTOP of {s}": Fault(w, s, freeze) for s, w in zip(SERVICES, (20, 50, 20), strict=True)},
    **{
        f"SIGTERM of {s}": Fault(w, s, roll, True)
        for s, w in zip(SERVICES, (15, 50, 15), strict=True)
    },
    **{f"crash {n}": Fault(11, p.service, partial(crash_at, n), True) for n, p in POINTS.items()},
    "SIGSTOP at a named point": Fault(45, "", partial(freeze_at, None)),
    "SIGSTOP as a write connects": Fault(10, "worker", partial(freeze_at, "as a write connects")),
    "skewed clock": Fault(50, "", skew),
    **_network("redis", "Redis"),
    **_network("amqp", "RabbitMQ"),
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


def schedule(dice, count, names):
    """Every kind once, if there is room for that, and the rest by weight."""
    kinds = dice.sample(names, min(count, len(names)))
    kinds += dice.choices(names, [ALL[name].weight for name in names], k=count - len(kinds))
    dice.shuffle(kinds)
    return kinds


def under_sentinel():
    """The kinds that need neither a proxy before Redis nor a single server."""
    kept = (name for name, f in FAULTS.items() if f.victim != "redis" and "Redis" not in name)
    return [*FAILOVERS, *kept]
