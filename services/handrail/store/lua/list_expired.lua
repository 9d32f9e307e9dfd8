-- Lists the tasks that ended longer ago than the retention period, oldest first.
-- Arguments: the retention period, the maximum number of tasks
-- Replies: a list of refs
local retention, max_count = unpack(ARGV)
return redis.call('ZRANGEBYSCORE', PREFIX .. 'finished', '-inf', now() - retention, 'LIMIT', 0, max_count)
