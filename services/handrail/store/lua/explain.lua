-- explain: a task's place in every schedule, at one instant.
-- Replies: { JSON, view } | nothing
local task = open(resolve(ARGV[1]))
if not task then return {} end
local ref, tenant = task.ref, tenant_of(task.ref)

local place = {
  ref = ref,
  status = task.status,
  was_put_back = redis.call('HGET', task.key, 'unread') == '1',
  expired_leases = task.lapses,
  due = tonumber(redis.call('ZSCORE', P .. 'due', ref)),
  claimed = task.lease and tonumber(redis.call('HGET', task.key, 'claimed') or 0) or nil,
  ahead = redis.call('ZRANK', P .. 'ready:' .. tenant, ref) or nil,
  suspect = redis.call('ZRANK', P .. 'suspects', ref) ~= false,
  max_running = not has_room(tenant) and tonumber(redis.call('HGET', P .. 'max_running', tenant)) or nil,
  error = redis.call('HGET', task.key, 'fault') or nil,
  start = tonumber(task.start),
  behind = task.blocked and task.lane and redis.call('LINDEX', P .. task.lane, 0) or nil,
}
local ahead = task.line and redis.call('ZRANK', P .. 'line:' .. task.line, ref)
if ahead then
  local _, why, gives = room(task.line, spec_of(task.line), now())
  place.wait_queue = { gate = task.line, ahead = ahead, reason = why, retry_at = gives }
end
return { cjson.encode(place), redis.call('HGET', task.key, 'view') }
