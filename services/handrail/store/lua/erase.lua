-- Deletes a finished task, and records that its id and the ids merged into it stay taken.
-- Arguments: ref, the journal's version as the caller read it, then the ids of the task's outbox messages
-- Replies: erased
--          | changed     the task is not among the finished ones, or its journal has another version
--          | delivering  one of its deliveries or outbox messages has not been sent yet
local ref, version = unpack(ARGV, 1, 2)
local task, journal = load_task(ref), PREFIX .. 'journal:' .. ref
if not redis.call('ZSCORE', PREFIX .. 'finished', ref) then return 'changed' end
if redis.call('LLEN', journal) ~= tonumber(version) then return 'changed' end
for _, queue in ipairs(redis.call('SMEMBERS', PREFIX .. 'errands')) do
  if redis.call('ZSCORE', PREFIX .. 'errands:' .. queue, ref) then return 'delivering' end
end
for i = 3, #ARGV do
  if redis.call('HEXISTS', PREFIX .. 'letters', ARGV[i]) == 1 then return 'delivering' end
end

local all_refs = redis.call('SMEMBERS', PREFIX .. 'aliases:' .. ref)
all_refs[#all_refs + 1] = ref
for _, each_ref in ipairs(all_refs) do
  local is_recorded, set, member = was_erased(each_ref)
  if not is_recorded then redis.call('SADD', set, member) end
end
if task then remove_from_indexes(task) end -- The task's hash may have been deleted by hand.
redis.call('ZREM', PREFIX .. 'finished', ref)
for _, each_ref in ipairs(all_refs) do redis.call('DEL', PREFIX .. 'alias:' .. each_ref) end
redis.call('DEL', PREFIX .. 'task:' .. ref, journal, PREFIX .. 'aliases:' .. ref)
return 'erased'
