-- read: a journal from a version on. Replies: { ref, entries }
local ref = resolve(ARGV[1])
return { ref, redis.call('LRANGE', P .. 'journal:' .. ref, ARGV[2], -1) }
