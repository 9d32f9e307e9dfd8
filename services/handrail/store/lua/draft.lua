-- draft: keeps the text of an unfinished answer, and tells its watchers.
-- Watchers read it from here, so whatever they were shown is stored.
local task, lease, text = open(ARGV[1]), ARGV[2], ARGV[3]
if task and task.lease == lease and task.watch > 1 then
  redis.call('HSET', task.key, 'draft', text)
  redis.call('PUBLISH', P .. 'changes', task.ref)
end
