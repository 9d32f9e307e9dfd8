-- read: a journal from a version on. Replies: { ref, entries, draft }
local ref = resolve(ARGV[1])
local entries = redis.call('LRANGE', P .. 'journal:' .. ref, ARGV[2], -1)
return { ref, entries, redis.call('HGET', P .. 'task:' .. ref, 'draft') or '' }
