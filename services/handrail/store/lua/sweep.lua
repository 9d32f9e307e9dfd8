-- sweep: waiting or running -> queued, for timers and leases that have run out.
-- Replies: the time, and how many tasks became runnable
local time = now()
local due = redis.call('ZRANGEBYSCORE', P .. 'due', '-inf', time, 'LIMIT', 0, ARGV[1])
for _, ref in ipairs(due) do
  local task = open(ref)
  if task then
    if task.lease then task.lapses = redis.call('HINCRBY', task.key, 'lapses', 1) end
    unschedule(task)
    enqueue(task, task.status == 'undoing' and 'undoing')
  else
    redis.call('ZREM', P .. 'due', ref) -- Deleted by hand; it must not stop the sweep.
  end
end
return { time, #due }
