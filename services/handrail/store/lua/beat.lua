-- beat: notes that a worker is alive for so long, and forgets those that have gone silent.
local id, description, lasts = unpack(ARGV)
local time = now()
redis.call('HSET', P .. 'workers', id, description)
redis.call('ZADD', P .. 'workers:alive', time + lasts, id)
for _, gone in ipairs(redis.call('ZRANGEBYSCORE', P .. 'workers:alive', '-inf', time)) do
  redis.call('HDEL', P .. 'workers', gone)
  redis.call('ZREM', P .. 'workers:alive', gone)
end
