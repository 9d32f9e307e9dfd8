-- Records that a worker is alive, and forgets the workers whose heartbeats have expired.
-- Arguments: worker id, its description, how long the heartbeat lasts
-- Replies: nothing
local worker_id, description, lifetime = unpack(ARGV)
local time = now()
redis.call('HSET', PREFIX .. 'workers', worker_id, description)
redis.call('ZADD', PREFIX .. 'workers:alive', time + lifetime, worker_id)
for _, expired_id in ipairs(redis.call('ZRANGEBYSCORE', PREFIX .. 'workers:alive', '-inf', time)) do
  redis.call('HDEL', PREFIX .. 'workers', expired_id)
  redis.call('ZREM', PREFIX .. 'workers:alive', expired_id)
end
