-- limit: sets `max_running`. The arguments are pairs of tenant and cap, which may be empty.
for i = 1, #ARGV, 2 do
  if ARGV[i + 1] == '' then
    redis.call('HDEL', P .. 'max_running', ARGV[i])
  else
    redis.call('HSET', P .. 'max_running', ARGV[i], ARGV[i + 1])
  end
  rotate(ARGV[i])
end
