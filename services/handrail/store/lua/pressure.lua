-- pressure: figures of the whole namespace.
-- Replies: { tasks that run or could, open requests, unsent letters, bytes used, bytes allowed }
local demand, asking = redis.call('ZCARD', P .. 'suspects'), 0
for _, tenant in ipairs(redis.call('HKEYS', P .. 'weights')) do
  local running = tonumber(redis.call('HGET', P .. 'running', tenant)) or 0
  local cap = tonumber(redis.call('HGET', P .. 'max_running', tenant)) or math.huge
  demand = demand + math.min(cap, running + redis.call('ZCARD', P .. 'ready:' .. tenant))
  asking = asking + redis.call('ZCARD', P .. 'index:' .. tenant .. ':asking')
end
return { demand, asking, redis.call('ZCARD', P .. 'outbox'), memory() }
