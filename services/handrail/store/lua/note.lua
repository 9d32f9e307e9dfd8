-- note: adds to a tenant's record of operators' commands, even when Redis is short of memory.
return redis.call('RPUSH', P .. 'commands:' .. ARGV[1], ARGV[2])
