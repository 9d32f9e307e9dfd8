-- Stores a console session or ticket as "<key hash> <generation>". See store/sessions.py.
-- Arguments: the session's Redis key, the API key's hash, a generation to use if that API key has
--            none yet, the session's lifetime
-- Replies: OK
local session_key, key_hash, new_generation, lifetime = unpack(ARGV)
local generations = PREFIX .. 'generations'
redis.call('HSETNX', generations, key_hash, new_generation)
-- A session is valid only while its generation is stored, so the hash must outlive every session.
if redis.call('PTTL', generations) < tonumber(lifetime) then
  redis.call('PEXPIRE', generations, lifetime)
end
local generation = redis.call('HGET', generations, key_hash)
return redis.call('SET', session_key, key_hash .. ' ' .. generation, 'PX', lifetime)
