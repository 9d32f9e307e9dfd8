"""Reads and tampers with what a rig has stored, so that tests need not know Redis's keys."""

import json

# A journal entry as a later release might write it.
NEWER_ENTRY = '{"format":9,"commit":"c","events":[]}'


class Stored:
    """Reaches the keys of one rig's namespace. Tasks belong to the tenant `acme`."""

    def __init__(self, redis, key):
        self._redis, self._key = redis, key

    async def entries(self, task_id="t"):
        return await self._redis.lrange(self._journal(task_id), 0, -1)

    async def append(self, *entries, task_id="t"):
        await self._redis.rpush(self._journal(task_id), *entries)

    async def append_newer_format(self, task_id="t"):
        await self.append(NEWER_ENTRY, task_id=task_id)

    async def replace_first_entry(self, entry, task_id="t"):
        await self._redis.lset(self._journal(task_id), 0, entry)

    async def set_fields(self, task_id="t", **fields):
        await self._redis.hset(self._key(f"task:acme:{task_id}"), mapping=fields)

    async def expire_lease(self, task_id="t"):
        """Makes the task's lease or timer run out now."""
        await self._redis.zadd(self._key("due"), {f"acme:{task_id}": 0})

    async def count(self, status=None, tenant="acme"):
        """Returns how many tasks a tenant has, in all or with one status."""
        index = f"index:{tenant}:{status}" if status else f"index:{tenant}"
        return await self._redis.zcard(self._key(index))

    async def keys(self, pattern):
        return await self._redis.keys(self._key(pattern))

    async def age_cached_result(self, millis):
        """Makes the only cached result older by `millis`."""
        (key,) = await self.keys("cache:*")
        entry = json.loads(await self._redis.get(key))
        await self._redis.set(key, json.dumps(entry | {"at": entry["at"] - millis}))

    async def begin_next_budget_period(self):
        """Moves all spending back by one period, and makes the next sweep check every gate."""
        for key in await self.keys("budget:*"):
            await self._redis.hincrby(key, "period", -1)
        gates = await self._redis.zrange(self._key("gates"), 0, -1)
        await self._redis.zadd(self._key("gates"), dict.fromkeys(gates, 0))

    def _journal(self, task_id):
        return self._key(f"journal:acme:{task_id}")
