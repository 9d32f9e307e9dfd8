-- Stores a message that an AMQP queue refused, to be sent again after a delay.
-- A message that is not in the outbox yet is stored only while the outbox is short and Redis has
-- memory to spare, so that one full queue cannot crowd out tasks.
-- Arguments: the message's id, the message, the delay
-- Replies: 1 | 0 if there is no room for the message
local id, message, delay = unpack(ARGV)
local MAX_MESSAGES, MAX_MEMORY_FRACTION = 10000, 0.5

if redis.call('HEXISTS', PREFIX .. 'letters', id) == 0 then
  if redis.call('ZCARD', PREFIX .. 'outbox') >= MAX_MESSAGES then return 0 end
  local used, allowed = memory_usage()
  if used + #message > allowed * MAX_MEMORY_FRACTION then return 0 end
end
redis.call('HSET', PREFIX .. 'letters', id, message)
redis.call('ZADD', PREFIX .. 'outbox', now() + delay, id)
return 1
