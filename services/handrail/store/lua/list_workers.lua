-- Lists the workers whose heartbeats have not expired.
-- Arguments: none
-- Replies: a list of their descriptions
local descriptions = {}
for i, worker_id in ipairs(redis.call('ZRANGEBYSCORE', PREFIX .. 'workers:alive', now() + 1, '+inf')) do
  descriptions[i] = redis.call('HGET', PREFIX .. 'workers', worker_id)
end
return descriptions
