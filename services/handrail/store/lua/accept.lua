-- accept: nothing -> queued, or waiting behind its lane.
-- Replies: accepted | blocked | conflict | full | no_flow | repeated <ref> | merged <ref>
local ref, digest, flow, entry, view, watch, lane, twins, window, merge, idle, priority, room = unpack(ARGV)
local key, tenant = P .. 'task:' .. ref, tenant_of(ref)

local alias = redis.call('HMGET', P .. 'alias:' .. ref, 'ref', 'digest')
local known = alias[2] or redis.call('HGET', key, 'digest')
if known then
  return known == digest and { 'repeated', alias[1] or ref } or { 'conflict' }
end
if room ~= '0' then
  local queued = redis.call('ZCARD', P .. 'index:' .. tenant .. ':queued')
  if queued + redis.call('SCARD', P .. 'lined:' .. tenant) >= tonumber(room) then return { 'full' } end
end
if redis.call('EXISTS', P .. 'flow:' .. flow) == 0 then return { 'no_flow' } end

if twins ~= '' then
  local recent = P .. 'recent:' .. tenant .. ':' .. twins
  local first = merge == '1' and redis.call('GET', recent)
  if first and first ~= ref and open(first) then
    redis.call('SADD', P .. 'aliases:' .. first, ref)
    redis.call('HSET', P .. 'alias:' .. ref, 'ref', first, 'digest', digest)
    return { 'merged', first }
  end
  redis.call('SET', recent, ref, 'PX', window)
end

local task = { ref = ref, key = key, seq = redis.call('INCR', P .. 'seq'), lapses = 0 }
redis.call('HSET', key, 'seq', task.seq, 'digest', digest, 'view', view, 'watch', watch)
if priority ~= '0' then
  task.rank = task.seq - priority * 1e12
  redis.call('HSET', key, 'rank', task.rank)
end
redis.call('RPUSH', P .. 'journal:' .. ref, entry)
redis.call('ZADD', P .. 'index:' .. tenant, task.seq, ref)
if idle ~= '0' then
  local previous = redis.call('SET', P .. 'talk:' .. tenant .. ':' .. lane, ref, 'PX', idle, 'GET')
  redis.call('HSET', key, 'talk', lane)
  if previous then redis.call('HSET', key, 'previous', previous) end
end
if lane ~= '' then
  lane = 'lane:' .. tenant .. ':' .. lane
  redis.call('HSET', key, 'lane', lane)
  if redis.call('RPUSH', P .. lane, ref) > 1 then
    redis.call('HSET', key, 'blocked', 1)
    set_status(task, 'waiting')
    return { 'blocked' }
  end
end
enqueue(task)
return { 'accepted' }
