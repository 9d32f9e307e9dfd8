-- take: gives the errands that are due to a holder. One whose hold lapses is due again.
-- After the fixed arguments come pairs of a queue and how many to take from it instead of `count`.
-- Replies: a list of { queue, ref, failures }
local holder, hold, count = unpack(ARGV, 1, 3)
local time, room, taken = now(), {}, {}
for i = 4, #ARGV, 2 do room[ARGV[i]] = ARGV[i + 1] end
for _, queue in ipairs(redis.call('SMEMBERS', P .. 'errands')) do
  local due = P .. 'errands:' .. queue
  for _, ref in ipairs(redis.call('ZRANGEBYSCORE', due, '-inf', time, 'LIMIT', 0, room[queue] or count)) do
    local errand = P .. 'errand:' .. queue .. ':' .. ref
    redis.call('ZADD', due, time + hold, ref)
    redis.call('HSET', errand, 'holder', holder)
    redis.call('HDEL', errand, 'again')
    taken[#taken + 1] = { queue, ref, tonumber(redis.call('HGET', errand, 'failures')) or 0 }
  end
end
return taken
