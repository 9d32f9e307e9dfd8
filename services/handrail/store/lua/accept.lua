-- accept: nothing -> queued, or waiting behind its lane.
-- Replies: accepted | blocked | conflict | full | no_memory | no_flow | repeated <ref> | merged <ref>
local ref, digest, flow, entry, view, watch, lane, twins, window, merge, idle, priority, room, at, tags = unpack(ARGV)
local key, tenant = P .. 'task:' .. ref, tenant_of(ref)

local FILL_TO, FIRST_GUESS, MEASURE_EVERY = 0.75, 16384, 250

-- The bytes that are left once every accepted task has grown as the latest did, and that size.
local function headroom()
  local known = redis.call('HMGET', P .. 'headroom', 'left', 'typical')
  if known[1] then return tonumber(known[1]), tonumber(known[2]) end
  local latest, total = redis.call('ZRANGE', P .. 'finished', -16, -1), 0
  for _, ended in ipairs(latest) do
    for _, kind in ipairs({ 'task:', 'journal:' }) do
      total = total + (redis.call('MEMORY', 'USAGE', P .. kind .. ended) or 0)
    end
  end
  local typical, used, allowed = math.ceil((total + FIRST_GUESS) / (#latest + 1)), memory()
  local left = math.floor(allowed * FILL_TO) - used - typical * (redis.call('GET', P .. 'unfinished') or 0)
  redis.call('HSET', P .. 'headroom', 'left', left, 'typical', typical)
  redis.call('PEXPIRE', P .. 'headroom', MEASURE_EVERY)
  return left, typical
end

local alias = redis.call('HMGET', P .. 'alias:' .. ref, 'ref', 'digest')
local known = alias[2] or redis.call('HGET', key, 'digest')
if known then
  return known == digest and { 'repeated', alias[1] or ref } or { 'conflict' }
end
if room ~= '0' then
  local queued = redis.call('ZCARD', P .. 'index:' .. tenant .. ':queued')
  if queued + redis.call('SCARD', P .. 'lined:' .. tenant) >= tonumber(room) then return { 'full' } end
end
local left, typical = headroom()
local needed = typical + #entry
if left < needed then return { 'no_memory' } end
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
redis.call('HSET', key, 'seq', task.seq, 'digest', digest, 'view', view, 'watch', watch, 'at', at, 'tags', tags)
redis.call('INCR', P .. 'unfinished')
redis.call('HINCRBY', P .. 'headroom', 'left', -needed)
if priority ~= '0' then
  task.rank = task.seq - priority * 1e12
  redis.call('HSET', key, 'rank', task.rank)
end
redis.call('RPUSH', P .. 'journal:' .. ref, entry)
redis.call('ZADD', P .. 'index:' .. tenant, task.seq, ref)
for _, tag in ipairs(cjson.decode(tags)) do
  redis.call('ZADD', P .. 'index:' .. tenant .. ':' .. tag, task.seq, ref)
end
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
