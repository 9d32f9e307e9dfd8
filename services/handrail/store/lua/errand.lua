-- errand: what its holder does with one: keep | postpone | leave | finish. `span` is for all but
-- the last. Only `postpone` counts as a failure.
-- One that a commit asked for again while it was held is due at once.
-- Replies: 1 | 0 if it has another holder
local queue, ref, holder, move, span = unpack(ARGV)
local due, errand = P .. 'errands:' .. queue, P .. 'errand:' .. queue .. ':' .. ref
if redis.call('HGET', errand, 'holder') ~= holder then return 0 end

if move == 'keep' then
  redis.call('ZADD', due, now() + span, ref)
elseif redis.call('HEXISTS', errand, 'again') == 1 then
  redis.call('DEL', errand)
  redis.call('ZADD', due, now(), ref)
elseif move ~= 'finish' then
  redis.call('HDEL', errand, 'holder')
  if move == 'postpone' then redis.call('HINCRBY', errand, 'failures', 1) end
  redis.call('ZADD', due, now() + span, ref)
else
  redis.call('DEL', errand)
  redis.call('ZREM', due, ref)
  if redis.call('EXISTS', due) == 0 then redis.call('SREM', P .. 'errands', queue) end
end
return 1
