-- Reads the tasks that succeeded before a task in its conversation, newest first.
-- It walks back through at most ten times as many tasks as it is asked for.
-- Arguments: ref, the maximum number of tasks
-- Replies: a list of { first journal entry, view }
local max_count, found = tonumber(ARGV[2]), {}
local ref, conversation = unpack(redis.call('HMGET', PREFIX .. 'task:' .. ARGV[1], 'previous', 'talk'))
for _ = 1, max_count * 10 do
  if not ref or #found == max_count then break end
  local status, view, previous, its_conversation =
    unpack(redis.call('HMGET', PREFIX .. 'task:' .. ref, 'status', 'view', 'previous', 'talk'))
  -- Stop if the earlier task was erased. Any task that now has its id is in another conversation.
  if its_conversation ~= conversation then break end
  if status == 'succeeded' then
    found[#found + 1] = { redis.call('LINDEX', PREFIX .. 'journal:' .. ref, 0), view }
  end
  ref = previous
end
return found
