-- Pauses or resumes a tenant or one of its agents.
-- A pause is listed in `troubled:<tenant>`, the set of degraded gates, which workers get with every
-- claim and commit. So workers never poll for pauses.
-- Arguments: the pause's gate, and a JSON record of who paused it and why, or '' to resume
-- Replies: 1 | 0 if it was already paused, or already resumed
local gate, record = unpack(ARGV)
local tenant = tenant_of(gate)
local pauses, degraded = PREFIX .. 'pauses:' .. tenant, PREFIX .. 'troubled:' .. tenant

if record == '' then
  redis.call('SREM', degraded, gate)
  redis.call('ZADD', PREFIX .. 'gates', 'XX', 0, gate) -- The next sweep wakes the waiting tasks.
  return redis.call('HDEL', pauses, gate)
end

redis.call('SADD', degraded, gate)
redis.call('PERSIST', degraded)
if redis.call('HSETNX', pauses, gate, record) == 0 then return 0 end

-- Every worker receives every nudge, so only the running tasks that the pause applies to get one.
local index, agent = PREFIX .. 'index:' .. tenant, string.match(gate, '^[^:]+:paused:(.*)')
for _, status in ipairs({ ':running', ':undoing' }) do
  local refs = agent == '*' and redis.call('ZRANGE', index .. status, 0, -1)
    or redis.call('ZINTER', 2, index .. status, index .. ':agent=' .. agent)
  for _, ref in ipairs(refs) do redis.call('PUBLISH', PREFIX .. NUDGES_CHANNEL, ref) end
end
return 1
