-- Defines gates and their wait queues. Scripts that need it include it after prelude.lua.
--
-- A gate, "<tenant>:<tool or model>:<name>", combines all the limits on calling one tool or model:
-- rate, concurrency, breaker and the tenant's budgets. A pause is a gate too, named
-- "<tenant>:paused:<agent or *>", which lets through either no task or all of them.
-- `limits` is a decoded `Gate` of store/gates.py. `work` names one model or tool call of a task.
--
--   rate:<gate>        zset  recent calls, by the latest time they can have reached the server
--   holders:<gate>     set   "<ref> <work>" for each call in flight
--   holds:<ref>        hash  by work, a task's reservations: the limits, plus `lease`, and
--                            `ticket`, which is the call's member in rate:<gate>
--   breaker:<gate>     hash  `recent` outcomes. Once it has opened, also how many calls to `allow`
--                            at once, when it `reopens` to calls, and the length of its `pause`
--   troubled:<tenant>  set   the degraded gates: those that have a breaker hash or are paused
--   pauses:<tenant>    hash  by gate, who paused it and why
--   budget:<name>      hash  the current `period`, and the amounts `used` and `reserved`
--   line:<gate>        zset  the wait queue: parked refs by priority, then by when they first waited
--   lined:<tenant>     set   the refs in all of a tenant's wait queues
--   called:<gate>      zset  refs that were woken and have yet to reserve, by when they were woken
--   gates              zset  the gates that have a wait queue, by when the sweep next checks them
--   specs              hash  by gate, the limits under which it last refused a reservation
local MAX_WOKEN = 100 -- How many tasks one gate may have woken that have yet to reserve.
local RESUME_BATCH = 1000 -- How many tasks are woken at a time after a pause.
local WOKEN_TIMEOUT_MS = 2000 -- How long capacity is set aside for a woken task.
local RECHECK_INTERVAL_MS = 250

local function stored_limits(gate)
  return cjson.decode(redis.call('HGET', PREFIX .. 'specs', gate) or '{}')
end

-- Returns a budget's amount used in the current period, its amount reserved, and that period.
local function budget_state(budget, time)
  local period = math.floor(time / budget.window)
  local fields = redis.call('HMGET', PREFIX .. 'budget:' .. budget.name, 'period', 'used', 'reserved')
  local used = tonumber(fields[1]) == period and tonumber(fields[2]) or 0
  return used, tonumber(fields[3]) or 0, period
end

-- Returns how many more calls may start now, the name of the tightest limit ('' if there is none),
-- and the time at which that limit next frees capacity (0 if that is unknown). The names are:
-- rate, concurrency, breaker, reserved, and "<wait or refuse> <unit>" for a spent budget.
local function gate_capacity(gate, limits, time)
  local free, reason, retry_at = math.huge, '', 0
  local function limit_to(count, limit_name, frees_at)
    if count < free then free, reason, retry_at = count, limit_name, frees_at or 0 end
  end
  for _, budget in ipairs(limits.budgets or {}) do
    local used, reserved, period = budget_state(budget, time)
    if budget.on_spent and used >= budget.limit then
      return 0, budget.on_spent .. ' ' .. budget.unit, (period + 1) * budget.window
    elseif budget.on_spent and budget.amount > 0 then
      limit_to(math.ceil((budget.limit - used - reserved) / budget.amount), 'reserved')
    end
  end
  local breaker = redis.call('HMGET', PREFIX .. 'breaker:' .. gate, 'allow', 'reopens')
  local trial_calls, blocked_until = breaker[1], breaker[2]
  local in_flight = (trial_calls or limits.slots) and redis.call('SCARD', PREFIX .. 'holders:' .. gate)
  if trial_calls then
    if time < tonumber(blocked_until) then return 0, 'breaker', tonumber(blocked_until) end
    limit_to(trial_calls - in_flight, 'breaker')
  end
  if limits.slots then limit_to(limits.slots - in_flight, 'concurrency') end
  if limits.rate then
    local rate_log = PREFIX .. 'rate:' .. gate
    redis.call('ZREMRANGEBYSCORE', rate_log, '-inf', time - limits.window)
    local remaining = limits.rate - redis.call('ZCARD', rate_log)
    local oldest = remaining <= MAX_WOKEN and redis.call('ZRANGE', rate_log, 0, 0, 'WITHSCORES')[2]
    limit_to(remaining, 'rate', oldest and oldest + limits.window)
  end
  return free, reason, retry_at
end

-- Counts a call against its gate's rate for one window from `arrived_by`.
local function add_to_rate_log(reservation, arrived_by)
  redis.call('ZADD', PREFIX .. 'rate:' .. reservation.gate, arrived_by, reservation.ticket)
  redis.call('PEXPIRE', PREFIX .. 'rate:' .. reservation.gate, reservation.window + reservation.transit)
end

-- Returns how many woken tasks have yet to reserve, and forgets those that have timed out.
local function count_woken(gate, time)
  local key = PREFIX .. 'called:' .. gate
  local count = redis.call('ZCARD', key)
  if count == 0 then return 0 end
  return count - redis.call('ZREMRANGEBYSCORE', key, '-inf', time - WOKEN_TIMEOUT_MS)
end

-- Wakes as many tasks from the front of a wait queue as the gate has capacity for, and schedules
-- the next check of the gate. Returns how many tasks it woke.
local function wake_waiters(gate)
  local wait_queue, time, woken = PREFIX .. 'line:' .. gate, now(), 0
  if redis.call('EXISTS', wait_queue) == 0 then
    if redis.call('ZREM', PREFIX .. 'gates', gate) == 1 then redis.call('HDEL', PREFIX .. 'specs', gate) end
    return 0
  end
  local free, reason, retry_at = gate_capacity(gate, stored_limits(gate), time)
  -- If a spent budget refuses calls, the tasks are woken so that they get their refusal.
  if string.find(reason, '^refuse') then free = MAX_WOKEN end
  local to_wake = math.min(free, MAX_WOKEN) - count_woken(gate, time)
  local is_pause = string.find(gate, '^[^:]+:paused:')
  if is_pause then
    free = redis.call('HEXISTS', PREFIX .. 'pauses:' .. tenant_of(gate), gate) == 1 and 0 or RESUME_BATCH
    to_wake = free
  end
  while woken < to_wake do
    local ref = redis.call('ZPOPMIN', wait_queue)[1]
    if not ref then break end
    local task = load_task(ref)
    redis.call('SREM', PREFIX .. 'lined:' .. tenant_of(ref), ref)
    if task then
      redis.call('ZREM', PREFIX .. 'due', ref)
      if not is_pause then redis.call('ZADD', PREFIX .. 'called:' .. gate, time, ref) end
      enqueue(task)
      woken = woken + 1
    end
  end
  local next_check = time + (free <= 0 and 4 or 1) * RECHECK_INTERVAL_MS
  if (free <= 0 or reason == 'rate') and retry_at > time then next_check = math.min(next_check, retry_at) end
  redis.call('ZADD', PREFIX .. 'gates', next_check, gate)
  return woken
end

-- Puts a parked task in a gate's wait queue, and returns how many tasks the gate woke.
-- A task that was woken and then refused again gets its old position back.
local function join_wait_queue(task, gate)
  local priority_offset = task.seq - (task.rank or task.seq)
  redis.call('HSETNX', task.key, 'place', redis.call('INCR', PREFIX .. 'seq') - priority_offset)
  redis.call('HSET', task.key, 'line', gate)
  local position, deadline = unpack(redis.call('HMGET', task.key, 'place', 'deadline'))
  redis.call('ZADD', PREFIX .. 'line:' .. gate, position, task.ref)
  redis.call('SADD', PREFIX .. 'lined:' .. tenant_of(task.ref), task.ref)
  if deadline and deadline ~= '' then redis.call('ZADD', PREFIX .. 'due', deadline, task.ref) end
  -- The deadline is for this wait only. Left in place, it would cut short the task's next wait.
  redis.call('HDEL', task.key, 'deadline')
  return wake_waiters(gate)
end

local function leave_wait_queue(task)
  if not task.waiting_at then return end
  redis.call('ZREM', PREFIX .. 'line:' .. task.waiting_at, task.ref)
  redis.call('ZREM', PREFIX .. 'called:' .. task.waiting_at, task.ref)
  redis.call('SREM', PREFIX .. 'lined:' .. tenant_of(task.ref), task.ref)
  redis.call('HDEL', task.key, 'line')
  task.waiting_at = false
end

-- Reserves capacity at a gate for one call, and returns nothing. If there is no capacity, returns
-- the limit's name and when to retry. The name is 'line' if the gate has no limit at present, but
-- other tasks are waiting ahead of this one.
local function reserve(task, work, limits, deadline)
  local gate, reservations, time = limits.gate, PREFIX .. 'holds:' .. task.ref, now()
  if task.has_reservations and redis.call('HEXISTS', reservations, work) == 1 then return end

  local was_woken = task.waiting_at == gate
  local ahead = was_woken and 0 or redis.call('ZCARD', PREFIX .. 'line:' .. gate)
  local free, reason, retry_at = gate_capacity(gate, limits, time)
  -- A newcomer may not overtake the tasks that wait, or take what is set aside for woken tasks.
  if not was_woken then free = ahead > 0 and 0 or free - count_woken(gate, time) end
  if was_woken or free > 0 then leave_wait_queue(task) end
  if free <= 0 then
    if reason == 'rate' then
      retry_at = math.max(retry_at, time) + math.floor(ahead / limits.rate) * limits.window
    end
    redis.call('HSET', task.key, 'deadline', deadline or '')
    redis.call('HSET', PREFIX .. 'specs', gate, cjson.encode(limits))
    redis.call('ZADD', PREFIX .. 'gates', 'NX', time + RECHECK_INTERVAL_MS, gate)
    return reason == '' and 'line' or reason, retry_at
  end

  local reservation = limits
  redis.call('HDEL', task.key, 'place')
  if not task.has_reservations then task.has_reservations = redis.call('HSET', task.key, 'holds', 1) end
  redis.call('SADD', PREFIX .. 'holders:' .. gate, task.ref .. ' ' .. work)
  if reservation.rate then
    reservation.ticket = redis.call('INCR', PREFIX .. 'seq') -- The call's member in the rate log.
    add_to_rate_log(reservation, time + reservation.transit)
  end
  reservation.lease = task.lease
  redis.call('HSET', reservations, work, cjson.encode(reservation))
  for _, budget in ipairs(reservation.budgets or {}) do
    redis.call('HINCRBY', PREFIX .. 'budget:' .. budget.name, 'reserved', budget.amount)
  end
end

-- Releases one call's reservation and returns it, or returns nothing if there is none.
-- If `lease` is given, the reservation must have been made under it. A task's next owner reserves
-- under the same `work`, and a worker that has lost its lease must not release that reservation.
local function release(ref, work, lease)
  local stored = redis.call('HGET', PREFIX .. 'holds:' .. ref, work)
  if not stored then return end
  local reservation = cjson.decode(stored)
  if lease and reservation.lease ~= lease then return end
  redis.call('HDEL', PREFIX .. 'holds:' .. ref, work)
  redis.call('SREM', PREFIX .. 'holders:' .. reservation.gate, ref .. ' ' .. work)
  redis.call('ZADD', PREFIX .. 'gates', 'XX', 0, reservation.gate) -- The next sweep checks the gate.
  for _, budget in ipairs(reservation.budgets or {}) do
    redis.call('HINCRBY', PREFIX .. 'budget:' .. budget.name, 'reserved', 0 - budget.amount)
  end
  return reservation
end

-- Releases the reservation of a call that has ended, and returns it.
-- The tool's or model's server counts a call against its rate limit when the call arrives. That was
-- no later than the reply, and is assumed to be within `transit` of sending. So the rate log gets
-- the earlier of those two times.
local function release_ended_call(ref, work, lease, duration)
  local reservation = release(ref, work, lease)
  if reservation and reservation.rate then
    local sent_at = now() - duration
    add_to_rate_log(reservation, math.min(now(), sent_at + reservation.transit))
  end
  return reservation
end

-- Cancels a task's timers, takes it out of the run and wait queues, and frees its lease and
-- reservations. Returns 1 if the freed lease lets another task run under `max_running`, or else 0.
local function unschedule(task)
  local tenant = tenant_of(task.ref)
  redis.call('ZREM', PREFIX .. 'due', task.ref)
  if task.start then redis.call('ZREM', PREFIX .. 'starts', starts_member(task)) end
  leave_wait_queue(task)
  if task.has_reservations then
    for _, work in ipairs(redis.call('HKEYS', PREFIX .. 'holds:' .. task.ref)) do release(task.ref, work) end
    redis.call('HDEL', task.key, 'holds')
  end
  if not task.lease then
    redis.call('ZREM', PREFIX .. 'ready:' .. tenant, task.ref)
    redis.call('ZREM', PREFIX .. 'suspects', task.ref)
    return 0
  end
  redis.call('HDEL', task.key, 'lease')
  redis.call('HINCRBY', PREFIX .. 'running', tenant, -1)
  join_rotation(tenant)
  local has_max_running = redis.call('HEXISTS', PREFIX .. 'max_running', tenant) == 1
  return has_max_running and redis.call('EXISTS', PREFIX .. 'ready:' .. tenant) or 0
end

-- Sets which task to park if the script fails from here on, or none if `ref` is nil. The task is
-- parked with the error, so that it cannot fail the script again when the caller reruns it. The
-- task is retried after a delay that doubles with each failure in a row.
local function park_on_failure(ref)
  local FIRST_DELAY_MS, MAX_DELAY_MS = 2000, 3600000
  on_failure = ref and function(problem)
    local task = load_task(ref)
    if not task then return end
    local error_count = redis.call('HINCRBY', task.key, 'faults', 1)
    local retry_at = now() + math.min(FIRST_DELAY_MS * 2 ^ (error_count - 1), MAX_DELAY_MS)
    unschedule(task)
    set_status(task, 'waiting')
    redis.call('HSET', task.key, 'fault', problem)
    if task.start then
      redis.call('ZADD', PREFIX .. 'starts', retry_at, starts_member(task))
    else
      redis.call('ZADD', PREFIX .. 'due', retry_at, ref)
    end
    return 'the task ' .. ref .. ' waits'
  end
end
