-- spare: has retention count as if a task had ended at some time, even when Redis is short of memory.
local ref, as_of = unpack(ARGV)
redis.call('ZADD', P .. 'finished', 'XX', as_of, ref)
