-- Stores the text of an answer that the model is still writing, and notifies the task's watchers.
-- Watchers read the text from Redis, so everything that they have been shown is stored.
-- Does nothing if the lease is lost, or if nobody watches all of the task's commits.
-- Arguments: ref, lease, the whole text so far
-- Replies: nothing
local task, lease, text = load_task(ARGV[1]), ARGV[2], ARGV[3]
if task and task.lease == lease and task.watch >= WATCH_ALL then
  redis.call('HSET', task.key, 'draft', text)
  redis.call('PUBLISH', PREFIX .. CHANGES_CHANNEL, task.ref)
end
