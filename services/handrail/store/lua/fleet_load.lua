-- Measures the load on the whole fleet, for metrics and autoscaling.
-- Arguments: none
-- Replies: { tasks that run or could run now, open requests, outbox messages, bytes used, bytes allowed }
local demand, open_requests = redis.call('ZCARD', PREFIX .. 'suspects'), 0
for _, tenant in ipairs(redis.call('HKEYS', PREFIX .. 'weights')) do
  local running = tonumber(redis.call('HGET', PREFIX .. 'running', tenant)) or 0
  local max_running = tonumber(redis.call('HGET', PREFIX .. 'max_running', tenant)) or math.huge
  demand = demand + math.min(max_running, running + redis.call('ZCARD', PREFIX .. 'ready:' .. tenant))
  open_requests = open_requests + redis.call('ZCARD', PREFIX .. 'index:' .. tenant .. ':' .. OPEN_REQUESTS_INDEX)
end
return { demand, open_requests, redis.call('ZCARD', PREFIX .. 'outbox'), memory_usage() }
