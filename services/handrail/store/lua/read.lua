-- Reads a journal from some version to its end.
-- Arguments: ref, the number of entries to skip
-- Replies: { the ref after following an alias, entries, the draft or '' }
local ref, version = resolve_alias(ARGV[1]), ARGV[2]
local entries = redis.call('LRANGE', PREFIX .. 'journal:' .. ref, version, -1)
return { ref, entries, redis.call('HGET', PREFIX .. 'task:' .. ref, 'draft') or '' }
