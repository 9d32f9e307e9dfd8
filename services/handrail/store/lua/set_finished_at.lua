-- Changes the time from which a finished task's retention period is counted.
-- It is a script because only scripts may write when Redis is past `maxmemory`.
-- Arguments: ref, the time, or +inf to exempt the task from retention
-- Replies: nothing
local ref, finished_at = unpack(ARGV)
redis.call('ZADD', PREFIX .. 'finished', 'XX', finished_at, ref)
