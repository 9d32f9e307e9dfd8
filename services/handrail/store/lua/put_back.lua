-- Parks a claimed task without a commit, because its worker cannot run it. For example, a later
-- release wrote the journal. This does not count as an expired lease.
-- Arguments: ref, lease, the delay until the task is runnable again
-- Replies: nothing
local task, lease, delay = load_task(ARGV[1]), ARGV[2], ARGV[3]
if not task or task.lease ~= lease then return end
unschedule(task)
set_status(task, 'waiting')
redis.call('HSET', task.key, 'unread', 1)
redis.call('ZADD', PREFIX .. 'due', now() + delay, task.ref)
