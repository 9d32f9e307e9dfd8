-- pause: shuts a gate, or with an empty record opens it. Workers learn of it as they learn of a
-- breaker, from their claims and commits, so it costs them nothing while nothing is paused.
-- Replies: 1 | 0 if it already was so
local gate, record = unpack(ARGV)
local tenant = tenant_of(gate)
local pauses, troubled = P .. 'pauses:' .. tenant, P .. 'troubled:' .. tenant

if record == '' then
  redis.call('SREM', troubled, gate)
  redis.call('ZADD', P .. 'gates', 'XX', 0, gate)
  return redis.call('HDEL', pauses, gate)
end

redis.call('SADD', troubled, gate)
redis.call('PERSIST', troubled)
for _, status in ipairs({ ':running', ':undoing' }) do
  for _, ref in ipairs(redis.call('ZRANGE', P .. 'index:' .. tenant .. status, 0, -1)) do
    redis.call('PUBLISH', P .. 'nudges', ref)
  end
end
return redis.call('HSETNX', pauses, gate, record)
