-- Deletes messages from the outbox, because they have been sent.
-- Arguments: the messages' ids
-- Replies: nothing
for _, id in ipairs(ARGV) do
  redis.call('ZREM', PREFIX .. 'outbox', id)
  redis.call('HDEL', PREFIX .. 'letters', id)
end
