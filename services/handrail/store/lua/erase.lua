-- erase: removes tasks that ended longer ago than the retention. Their letters stand on their own.
-- Replies: how many were looked at
local retention, count = unpack(ARGV)
local time, queues = now(), redis.call('SMEMBERS', P .. 'errands')
local old = redis.call('ZRANGEBYSCORE', P .. 'finished', '-inf', time - retention, 'LIMIT', 0, count)

local function has_errand(ref)
  for _, queue in ipairs(queues) do
    if redis.call('ZSCORE', P .. 'errands:' .. queue, ref) then return true end
  end
end

for _, ref in ipairs(old) do
  local task, index = open(ref), P .. 'index:' .. tenant_of(ref)
  if has_errand(ref) then
    redis.call('ZADD', P .. 'finished', time, ref)
  else
    for _, alias in ipairs(redis.call('SMEMBERS', P .. 'aliases:' .. ref)) do
      redis.call('DEL', P .. 'alias:' .. alias)
    end
    redis.call('DEL', P .. 'task:' .. ref, P .. 'journal:' .. ref, P .. 'aliases:' .. ref)
    redis.call('ZREM', P .. 'finished', ref)
    redis.call('ZREM', index, ref)
    if task then redis.call('ZREM', index .. ':' .. task.status, ref) end
  end
end
return #old
