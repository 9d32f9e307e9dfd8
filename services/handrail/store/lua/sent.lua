-- sent: forgets the letters whose ids are the arguments.
for _, id in ipairs(ARGV) do
  redis.call('ZREM', P .. 'outbox', id)
  redis.call('HDEL', P .. 'letters', id)
end
