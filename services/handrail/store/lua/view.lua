-- view: reads a task's view, and has its changes published: 0 no, 1 when it rests, 2 all.
-- Replies: { ref, status, view, draft, unread } | nothing
local task, watch = open(resolve(ARGV[1])), tonumber(ARGV[2])
if not task then return {} end
if watch > task.watch then redis.call('HSET', task.key, 'watch', watch) end
return { task.ref, task.status, unpack(redis.call('HMGET', task.key, 'view', 'draft', 'unread')) }
