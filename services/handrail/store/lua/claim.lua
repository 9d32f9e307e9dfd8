-- Leases runnable tasks to a worker, taking from the tenants in proportion to their weights.
-- Arguments: the maximum number of tasks, the lease, its duration, 1 to include one suspect or else 0
-- Replies: a list of { ref, expired leases, 1 if a suspect or else 0, watch level, degraded gates,
--          journal }. These become a `Claim` in store/schedule.py.
local max_count, lease, duration, take_suspect = tonumber(ARGV[1]), ARGV[2], ARGV[3], ARGV[4]
local rotation, time, claimed = PREFIX .. 'rotation', now(), {}

local function claim(ref)
  local task = load_task(ref)
  if not task then return end -- The task was deleted by hand, which must not fail the other claims.
  park_on_failure(ref)
  redis.call('HSET', task.key, 'lease', lease, 'claimed', time, 'unread', '')
  if task.error_count then redis.call('HDEL', task.key, 'fault') end
  redis.call('ZADD', PREFIX .. 'due', time + duration, ref)
  redis.call('HINCRBY', PREFIX .. 'running', tenant_of(ref), 1)
  if task.status ~= 'undoing' then set_status(task, 'running') end
  local journal = redis.call('LRANGE', PREFIX .. 'journal:' .. ref, 0, -1)
  local is_suspect = task.expired_leases >= SUSPECT_AFTER_EXPIRED_LEASES and 1 or 0
  claimed[#claimed + 1] = { ref, task.expired_leases, is_suspect, task.watch, degraded_gates(ref), journal }
  park_on_failure(nil)
end

if take_suspect == '1' then
  for _, ref in ipairs(redis.call('ZRANGE', PREFIX .. 'suspects', 0, 99)) do
    if is_below_max_running(tenant_of(ref)) then
      redis.call('ZREM', PREFIX .. 'suspects', ref)
      claim(ref)
      break
    end
  end
end

while #claimed < max_count do
  local tenant = redis.call('ZRANGE', rotation, 0, 0)[1]
  if not tenant then break end
  local ref = is_below_max_running(tenant) and redis.call('ZPOPMIN', PREFIX .. 'ready:' .. tenant)[1]
  if ref then
    claim(ref)
    local weight = redis.call('HGET', PREFIX .. 'weights', tenant) or 1
    redis.call('ZINCRBY', rotation, 1 / weight, tenant)
  else
    redis.call('ZREM', rotation, tenant)
  end
end
return claimed
