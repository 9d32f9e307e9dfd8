-- recall: the tasks that succeeded before this one in its conversation, newest first.
-- Replies: a list of { first journal entry, view }
local ref, keep, found = ARGV[1], tonumber(ARGV[2]), {}
for _ = 1, keep * 10 do
  ref = redis.call('HGET', P .. 'task:' .. ref, 'previous')
  if not ref or #found == keep then break end
  local f = redis.call('HMGET', P .. 'task:' .. ref, 'status', 'view')
  if f[1] == 'succeeded' then
    found[#found + 1] = { redis.call('LINDEX', P .. 'journal:' .. ref, 0), f[2] }
  end
end
return found
