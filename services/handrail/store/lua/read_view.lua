-- Reads a task's view, and raises its watch level, which says which of its commits are announced.
-- The level is never lowered.
-- Arguments: ref, the watch level (`Watch` in store/constants.py)
-- Replies: the task's `view_row` | {} if there is no such task
local task, watch = load_task(resolve_alias(ARGV[1])), tonumber(ARGV[2])
if not task then return {} end
if watch > task.watch then redis.call('HSET', task.key, 'watch', watch) end
return view_row(task.ref)
