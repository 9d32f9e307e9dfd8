-- recall: the tasks that succeeded before this one in its conversation, newest first.
-- Replies: a list of { first journal entry, view }
local keep, found = tonumber(ARGV[2]), {}
local ref, talk = unpack(redis.call('HMGET', P .. 'task:' .. ARGV[1], 'previous', 'talk'))
for _ = 1, keep * 10 do
  if not ref or #found == keep then break end
  local f = redis.call('HMGET', P .. 'task:' .. ref, 'status', 'view', 'previous', 'talk')
  if f[4] ~= talk then break end -- Erased, and its id may now be someone else's.
  if f[1] == 'succeeded' then
    found[#found + 1] = { redis.call('LINDEX', P .. 'journal:' .. ref, 0), f[2] }
  end
  ref = f[3]
end
return found
