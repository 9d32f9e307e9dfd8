-- expired: the tasks that ended longer ago than the retention. Replies: a list of refs
local retention, count = unpack(ARGV)
return redis.call('ZRANGEBYSCORE', P .. 'finished', '-inf', now() - retention, 'LIMIT', 0, count)
