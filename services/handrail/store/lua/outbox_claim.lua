-- Claims the outbox messages that are overdue, and hides them from other callers for a time.
-- Arguments: the maximum number of messages, how long to hide them
-- Replies: a list of messages
local max_count, duration = unpack(ARGV)
local time, messages = now(), {}
for _, id in ipairs(redis.call('ZRANGEBYSCORE', PREFIX .. 'outbox', '-inf', time, 'LIMIT', 0, max_count)) do
  redis.call('ZADD', PREFIX .. 'outbox', time + duration, id)
  local message = redis.call('HGET', PREFIX .. 'letters', id)
  if message then messages[#messages + 1] = message else redis.call('ZREM', PREFIX .. 'outbox', id) end
end
return messages
