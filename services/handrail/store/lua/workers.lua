-- workers: Replies: the descriptions of those that are alive
local found = {}
for i, id in ipairs(redis.call('ZRANGEBYSCORE', P .. 'workers:alive', now() + 1, '+inf')) do
  found[i] = redis.call('HGET', P .. 'workers', id)
end
return found
