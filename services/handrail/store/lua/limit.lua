-- limit: sets tenants' shares. The arguments are triples of tenant, cap (or empty) and weight.
for i = 1, #ARGV, 3 do
  local tenant, cap, weight = unpack(ARGV, i, i + 2)
  if cap == '' then
    redis.call('HDEL', P .. 'max_running', tenant)
  else
    redis.call('HSET', P .. 'max_running', tenant, cap)
  end
  redis.call('HSET', P .. 'weights', tenant, weight)
  rotate(tenant)
end
-- Quotas may have changed too, so the heads of the lines are woken to meet today's.
redis.call('DEL', P .. 'specs')
