"""A namespace's Redis keys as JSON, which any version of Redis or Valkey can load."""

import json
import re

_READ = {
    "string": ("GET",),
    "hash": ("HGETALL",),
    "list": ("LRANGE", 0, -1),
    "set": ("SMEMBERS",),
    "zset": ("ZRANGE", 0, -1, "WITHSCORES"),
}
# One script, so that no commit falls between two keys.
_TAKE = """
local read, found = cjson.decode(ARGV[2]), {}
for _, key in ipairs(redis.call('KEYS', ARGV[1] .. '*')) do
  local kind = redis.call('TYPE', key).ok
  local value = redis.call(read[kind][1], key, unpack(read[kind], 2))
  found[#found + 1] = { string.sub(key, #ARGV[1] + 1), kind, redis.call('PTTL', key), value }
end
return found
"""
_INSTANT = re.compile(r"(?<![\w.-])\d{13}(?!\w)")
_YEAR = 365 * 86_400_000


async def now(rig):
    seconds, micros = await rig.redis.time()
    return seconds * 1000 + micros // 1000


async def take(rig):
    keys = {}
    for name, kind, ttl, value in sorted(
        await rig.redis.eval(_TAKE, 0, rig.key(""), json.dumps(_READ))
    ):
        value = value.decode() if kind == b"string" else [part.decode() for part in value]
        if kind in (b"hash", b"zset"):
            value = dict(zip(value[::2], value[1::2], strict=True))
        keys[name.decode()] = {kind.decode(): value} | ({"ttl": ttl} if ttl > 0 else {})
    return {"taken_at": await now(rig), "keys": keys}


async def load(rig, snapshot, age):
    """As if it had been taken `age` milliseconds ago, whatever today's date is."""
    then = snapshot["taken_at"]
    shift = await now(rig) - age - then

    def moved(match):
        return str(int(match[0]) + shift * (abs(int(match[0]) - then) < _YEAR))

    text = _INSTANT.sub(moved, json.dumps(snapshot["keys"], ensure_ascii=False))
    text = text.replace(snapshot["world"], rig.world.url)
    pipeline = rig.redis.pipeline()
    for name, stored in json.loads(text).items():
        key, ttl = rig.key(name), stored.pop("ttl", None)
        if name.startswith("budget:"):  # Its time is the number of a period.
            period = int(stored["hash"]["period"]) + shift // int(name.rpartition(":")[2])
            stored["hash"]["period"] = period
        match stored:
            case {"string": value}:
                pipeline.set(key, value)
            case {"hash": fields}:
                pipeline.hset(key, mapping=fields)
            case {"list": items}:
                pipeline.rpush(key, *items)
            case {"set": members}:
                pipeline.sadd(key, *members)
            case {"zset": scores}:
                pipeline.zadd(key, scores)
        if ttl:
            pipeline.pexpire(key, ttl - age)
    await pipeline.execute()
