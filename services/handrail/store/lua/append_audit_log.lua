-- Appends an operator's command to a tenant's audit log.
-- It is a script because only scripts may write when Redis is past `maxmemory`.
-- Arguments: tenant, the record as JSON
-- Replies: the length of the log
local tenant, record = unpack(ARGV)
return redis.call('RPUSH', PREFIX .. 'commands:' .. tenant, record)
