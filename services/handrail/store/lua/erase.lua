-- erase: finished -> nothing, if the journal is still as long as the caller saw it.
-- With `reserve`, its ids are conflicts for so long. After that come the ids of its letters.
-- Replies: erased | changed | delivering
local ref, version, reserve = unpack(ARGV, 1, 3)
local task, journal = open(ref), P .. 'journal:' .. ref
if not redis.call('ZSCORE', P .. 'finished', ref) then return 'changed' end
if redis.call('LLEN', journal) ~= tonumber(version) then return 'changed' end
for _, queue in ipairs(redis.call('SMEMBERS', P .. 'errands')) do
  if redis.call('ZSCORE', P .. 'errands:' .. queue, ref) then return 'delivering' end
end
for i = 4, #ARGV do
  if redis.call('HEXISTS', P .. 'letters', ARGV[i]) == 1 then return 'delivering' end
end

local ids = redis.call('SMEMBERS', P .. 'aliases:' .. ref)
ids[#ids + 1] = ref
for _, id in ipairs(ids) do
  redis.call('DEL', P .. 'alias:' .. id)
  if reserve ~= '0' then
    redis.call('HSET', P .. 'alias:' .. id, 'digest', 'erased')
    redis.call('PEXPIRE', P .. 'alias:' .. id, reserve)
  end
end
if task then unindex(task) end -- Otherwise it was deleted by hand.
redis.call('DEL', P .. 'task:' .. ref, journal, P .. 'aliases:' .. ref)
redis.call('ZREM', P .. 'finished', ref)
return 'erased'
