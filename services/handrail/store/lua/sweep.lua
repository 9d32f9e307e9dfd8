-- Makes tasks runnable whose timer or lease has run out, whose start time has come, or whose gate
-- has capacity again.
-- Arguments: the maximum number of items of each of those three sorts
-- Replies: { Redis's time, tasks made runnable, when the next item is due }
local MINUTE_MS = 60000
local max_count, time = ARGV[1], now()

local function due_members(key_name)
  return redis.call('ZRANGEBYSCORE', PREFIX .. key_name, '-inf', time, 'LIMIT', 0, max_count)
end

local function next_due(key_name)
  return tonumber(redis.call('ZRANGE', PREFIX .. key_name, 0, 0, 'WITHSCORES')[2]) or time + MINUTE_MS
end

-- Timers and leases.
local due_refs = due_members('due')
for _, ref in ipairs(due_refs) do
  local task = load_task(ref)
  park_on_failure(ref)
  if task then
    if task.lease then task.expired_leases = redis.call('HINCRBY', task.key, 'lapses', 1) end
    unschedule(task)
    enqueue(task, task.status == 'undoing' and 'undoing' or 'queued')
  else
    redis.call('ZREM', PREFIX .. 'due', ref) -- The task was deleted by hand.
  end
end
local runnable = #due_refs

-- Delayed tasks that now join their serial queue.
for _, member in ipairs(due_members('starts')) do
  local ref = string.match(member, ' (.*)')
  local task = load_task(ref)
  park_on_failure(ref)
  redis.call('ZREM', PREFIX .. 'starts', member)
  if task and task.start and task.status == 'waiting' then
    local serial_key, conversation_idle = unpack(redis.call('HMGET', task.key, 'joins', 'idle'))
    redis.call('HDEL', task.key, 'blocked', 'start', 'joins', 'idle', 'fault')
    join_serial_queue(task, serial_key, conversation_idle ~= '0' and conversation_idle)
    if task.status == 'queued' then runnable = runnable + 1 end
  end
end

-- Wait queues.
for _, gate in ipairs(due_members('gates')) do
  on_failure = function()
    redis.call('ZADD', PREFIX .. 'gates', time + MINUTE_MS, gate)
    return 'the wait queue of ' .. gate .. ' is skipped for a minute'
  end
  runnable = runnable + wake_waiters(gate)
end
on_failure = nil

return { time, runnable, math.min(next_due('due'), next_due('starts'), next_due('gates')) }
