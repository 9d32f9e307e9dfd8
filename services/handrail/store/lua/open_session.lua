-- Stores a console session, or a one-time sign-in ticket, as "<API key hash> <generation>". The
-- generation is a random string that all the sessions of one API key share, so deleting it ends
-- them all. See store/sessions.py.
-- Arguments: the session's Redis key, the API key's hash, a generation to use if that API key has
--            none yet, the session's lifetime
-- Replies: OK
local session_key, key_hash, new_generation, lifetime = unpack(ARGV)
local generations = PREFIX .. 'generations'
redis.call('HSETNX', generations, key_hash, new_generation)
-- A session is valid only while its generation is stored, so `generations` must outlive it.
if redis.call('PTTL', generations) < tonumber(lifetime) then
  redis.call('PEXPIRE', generations, lifetime)
end
local generation = redis.call('HGET', generations, key_hash)
return redis.call('SET', session_key, key_hash .. ' ' .. generation, 'PX', lifetime)
