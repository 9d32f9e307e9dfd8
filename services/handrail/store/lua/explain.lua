-- Reports a task's lease, timer and positions in all queues, as they are at one instant.
-- Arguments: ref
-- Replies: { a `SchedulingState` of store/admin.py as JSON, the stored view } | {} if there is no such task
local task = load_task(resolve_alias(ARGV[1]))
if not task then return {} end
local ref, tenant = task.ref, tenant_of(task.ref)

local state = {
  ref = ref,
  status = task.status,
  was_put_back = redis.call('HGET', task.key, 'unread') == '1',
  expired_leases = task.expired_leases,
  due = tonumber(redis.call('ZSCORE', PREFIX .. 'due', ref)),
  claimed = task.lease and tonumber(redis.call('HGET', task.key, 'claimed') or 0) or nil,
  ahead = redis.call('ZRANK', PREFIX .. 'ready:' .. tenant, ref) or nil,
  suspect = redis.call('ZRANK', PREFIX .. 'suspects', ref) ~= false,
  error = redis.call('HGET', task.key, 'fault') or nil,
  start = tonumber(task.start),
}
if not is_below_max_running(tenant) then
  state.max_running = tonumber(redis.call('HGET', PREFIX .. 'max_running', tenant))
end
if task.blocked and task.serial_queue then
  state.behind = redis.call('LINDEX', PREFIX .. task.serial_queue, 0) or nil
end
local gate = task.waiting_at
local ahead_at_gate = gate and redis.call('ZRANK', PREFIX .. 'line:' .. gate, ref)
if ahead_at_gate then
  local _, reason, retry_at = gate_capacity(gate, stored_limits(gate), now())
  state.wait_queue = { gate = gate, ahead = ahead_at_gate, reason = reason, retry_at = retry_at }
end
return { cjson.encode(state), redis.call('HGET', task.key, 'view') }
