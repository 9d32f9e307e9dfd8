-- Stores the tenants' scheduling limits from a configuration that has just been loaded.
-- Arguments: for each tenant, its name, its `max_running` or '' for none, and its weight
-- Replies: nothing
for i = 1, #ARGV, 3 do
  local tenant, max_running, weight = unpack(ARGV, i, i + 2)
  if max_running == '' then
    redis.call('HDEL', PREFIX .. 'max_running', tenant)
  else
    redis.call('HSET', PREFIX .. 'max_running', tenant, max_running)
  end
  redis.call('HSET', PREFIX .. 'weights', tenant, weight)
  join_rotation(tenant)
end
-- Quotas may have changed too. Without stored limits, each gate wakes the front of its wait queue,
-- and those tasks ask again under the current limits.
redis.call('DEL', PREFIX .. 'specs')
