-- put_back: running -> waiting, for a task that this release cannot read, whatever its version.
local task, lease, pause = open(ARGV[1]), ARGV[2], ARGV[3]
if not task or task.lease ~= lease then return end
unschedule(task)
set_status(task, 'waiting')
redis.call('HSET', task.key, 'unread', 1)
redis.call('ZADD', P .. 'due', now() + pause, task.ref)
