-- Ends the console sessions and sign-in tickets of all API keys but the given ones. It deletes each
-- key's "generation", the random string that its tokens must match (see store/sessions.py).
-- Arguments: the hashes of the keys whose sessions stay valid
-- Replies: 1
local generations, stays_valid = PREFIX .. 'generations', {}
for _, key_hash in ipairs(ARGV) do stays_valid[key_hash] = true end
for _, key_hash in ipairs(redis.call('HKEYS', generations)) do
  if not stays_valid[key_hash] then redis.call('HDEL', generations, key_hash) end
end
return 1
