-- Claims the deliveries that are due. A delivery whose claim expires is due again.
-- Arguments: the holder, the claim's duration, the maximum number to take from each queue, then a
--            queue's name and its own maximum for each queue that has a different one
-- Replies: a list of { queue, ref, failures so far }
local holder, duration, default_max = unpack(ARGV, 1, 3)
local time, max_by_queue, claimed = now(), {}, {}
for i = 4, #ARGV, 2 do max_by_queue[ARGV[i]] = ARGV[i + 1] end
for _, queue in ipairs(redis.call('SMEMBERS', PREFIX .. 'errands')) do
  local queue_key, max_count = PREFIX .. 'errands:' .. queue, max_by_queue[queue] or default_max
  for _, ref in ipairs(redis.call('ZRANGEBYSCORE', queue_key, '-inf', time, 'LIMIT', 0, max_count)) do
    local delivery = PREFIX .. 'errand:' .. queue .. ':' .. ref
    redis.call('ZADD', queue_key, time + duration, ref)
    redis.call('HSET', delivery, 'holder', holder)
    redis.call('HDEL', delivery, 'again')
    claimed[#claimed + 1] = { queue, ref, tonumber(redis.call('HGET', delivery, 'failures')) or 0 }
  end
end
return claimed
