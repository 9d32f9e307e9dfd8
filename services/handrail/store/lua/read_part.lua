-- Reads a journal from some version on, and stops after the entry that reaches a size limit.
-- Arguments: ref, the number of entries to skip, the size limit in bytes
-- Replies: { the ref after following an alias, entries, the draft or '', the journal's latest version }
local ref, version, bytes_left = resolve_alias(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
local journal, entries = PREFIX .. 'journal:' .. ref, {}
local length = redis.call('LLEN', journal)
while bytes_left > 0 and version + #entries < length do
  local entry = redis.call('LINDEX', journal, version + #entries)
  entries[#entries + 1] = entry
  bytes_left = bytes_left - #entry
end
return { ref, entries, redis.call('HGET', PREFIX .. 'task:' .. ref, 'draft') or '', length }
