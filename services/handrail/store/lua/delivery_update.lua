-- Extends or ends a holder's claim on a delivery.
-- Arguments: queue, ref, holder, action, a duration. The action is one of:
--   keep      extend the claim by the duration
--   postpone  release the claim, count a failure, and make the delivery due after the duration
--   leave     the same as `postpone`, but count no failure
--   finish    delete the delivery
-- If a commit asked for the delivery again while it was held, the last three make it due at once.
-- Replies: 1 | 0 if the caller no longer holds the delivery
local queue, ref, holder, action, duration = unpack(ARGV)
local queue_key = PREFIX .. 'errands:' .. queue
local delivery = PREFIX .. 'errand:' .. queue .. ':' .. ref
if redis.call('HGET', delivery, 'holder') ~= holder then return 0 end

if action == 'keep' then
  redis.call('ZADD', queue_key, now() + duration, ref)
elseif redis.call('HEXISTS', delivery, 'again') == 1 then
  redis.call('DEL', delivery)
  redis.call('ZADD', queue_key, now(), ref)
elseif action ~= 'finish' then
  redis.call('HDEL', delivery, 'holder')
  if action == 'postpone' then redis.call('HINCRBY', delivery, 'failures', 1) end
  redis.call('ZADD', queue_key, now() + duration, ref)
else
  redis.call('DEL', delivery)
  redis.call('ZREM', queue_key, ref)
  if redis.call('EXISTS', queue_key) == 0 then redis.call('SREM', PREFIX .. 'errands', queue) end
end
return 1
