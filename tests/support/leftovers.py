"""Finds what finished tasks have wrongly left in Redis."""

from collections import Counter

from handrail.api.responses import FINAL_STATUSES


async def find_leftovers(redis, full_key):
    """Returns one entry for each leftover. `full_key` adds the namespace to a key's name."""
    keys = [key.decode() for key in await redis.keys(full_key("*"))]

    def named(*kinds):
        return [key for key in keys if key.startswith(tuple(map(full_key, kinds)))]

    # The key `letters` holds outbox messages, and the keys `errand*` hold deliveries.
    found, finished, leases = named("letters", "outbox", "errand"), set(), Counter()
    pipeline = redis.pipeline()
    for key in named("task:"):
        pipeline.hmget(key, "status", "lease")
    for key, (status, lease) in zip(named("task:"), await pipeline.execute(), strict=True):
        ref = key.removeprefix(full_key("task:")).encode()
        if status.decode() in FINAL_STATUSES:
            finished.add(ref)
        elif lease:
            leases[ref.partition(b":")[0]] += 1
        if lease and ref in finished:
            found.append(("lease", ref))
    # `line:` is a gate's wait queue, and `called:` holds the tasks that were woken from it.
    for key in named("due", "ready:", "suspects", "line:", "called:"):
        found += [(key, ref) for ref in await redis.zrange(key, 0, -1) if ref in finished]
    for key in named("lane:"):  # These are the serial queues.
        found += [(key, ref) for ref in await redis.lrange(key, 0, -1) if ref in finished]
    # `holders:` has a gate's concurrency slots, and `lined:` a tenant's tasks in any wait queue.
    for key in named("holders:", "lined:"):
        refs = (member.partition(b" ")[0] for member in await redis.smembers(key))
        found += [(key, ref) for ref in refs if ref in finished]
    found += [k for k in named("holds:") if k.removeprefix(full_key("holds:")).encode() in finished]
    # `holds:` has a task's reservations. If no task has any, no budget may have money reserved.
    for key in () if named("holds:") else named("budget:"):
        found += [(key, n) for n in await redis.hmget(key, "reserved") if int(n or 0)]
    # Each tenant's count of running tasks must equal the number of its leases.
    running = await redis.hgetall(full_key("running"))
    return found + [("running", t, n) for t, n in running.items() if int(n) != leases[t]]
