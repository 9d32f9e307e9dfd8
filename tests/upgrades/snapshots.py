"""Dumps and restores a namespace's keys as JSON, which works with any Redis or Valkey version."""

import json
import re

_READ = {
    "string": ("GET",),
    "hash": ("HGETALL",),
    "list": ("LRANGE", 0, -1),
    "set": ("SMEMBERS",),
    "zset": ("ZRANGE", 0, -1, "WITHSCORES"),
}
# One script reads all keys, so that no commit can happen halfway through the dump.
_TAKE = """
local read, found = cjson.decode(ARGV[2]), {}
for _, key in ipairs(redis.call('KEYS', ARGV[1] .. '*')) do
  local kind = redis.call('TYPE', key).ok
  local value = redis.call(read[kind][1], key, unpack(read[kind], 2))
  found[#found + 1] = { string.sub(key, #ARGV[1] + 1), kind, redis.call('PTTL', key), value }
end
return found
"""
_TIMESTAMP = re.compile(r"(?<![\w.-])\d{13}(?!\w)")
_YEAR = 365 * 86_400_000


async def now(rig):
    """Returns the time on Redis's clock, in milliseconds."""
    seconds, micros = await rig.redis.time()
    return seconds * 1000 + micros // 1000


async def take(rig):
    """Returns a snapshot of every key in the rig's namespace."""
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
    """Restores a snapshot, and shifts its timestamps so that it appears `age` milliseconds old."""
    taken_at = snapshot["taken_at"]
    shift = await now(rig) - age - taken_at

    def shifted(match):
        # A number that is over a year away from the snapshot's time is not a timestamp.
        return str(int(match[0]) + shift * (abs(int(match[0]) - taken_at) < _YEAR))

    text = _TIMESTAMP.sub(shifted, json.dumps(snapshot["keys"], ensure_ascii=False))
    text = text.replace(snapshot["world"], rig.world.url)
    pipeline = rig.redis.pipeline()
    for name, stored in json.loads(text).items():
        key, ttl = rig.key(name), stored.pop("ttl", None)
        if name.startswith("budget:"):  # A budget stores a period number, not a timestamp.
            period = int(stored["hash"]["period"]) + shift // int(name.rpartition(":")[2])
            stored["hash"]["period"] = period
        match stored:
            case {"string": value}:
                # Keep the signing secret (`seal`) of a service that is already running. Services
                # with different secrets refuse to share a namespace in RabbitMQ.
                pipeline.set(key, value, nx=name == "seal")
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
