-- Stores a new task, unless the submission is a duplicate or there is no room for it.
--
-- Named arguments
--   ref                 the task
--   digest              the hash of the submission's content
--   flow                the hash of the task's flow snapshot
--   entry, view         the first journal entry and the first view
--   watch               which commits are published (`Watch` in store/constants.py)
--   at                  the time of acceptance
--   tags                JSON list of the indexes that the task is found under
-- Optional named arguments
--   priority            tasks with a higher one run first
--   max_queued          the tenant's limit on tasks that are queued or waiting at a gate
--   dedup_windows       JSON list of { name, window, merge }: `DedupWindow` in store/submissions.py
--   idempotency_key     a key that no other ref may be accepted under
--   idempotency_window  how long that key stays taken
--   serial_key          the name of the task's serial queue
--   conversation_idle   if that queue is a conversation: the idle time after which it starts afresh
--   start_at            when the task joins that queue
-- Replies
--   { accepted }        the task is stored and runnable
--   { blocked }         the task is stored, and waits for its serial queue or its start time
--   { repeated, ref, first entry }   this id was submitted before, with the same content
--   { merged, ref, first entry }     the submission was merged into a recent duplicate
--   { conflict }        this id was submitted before, with other content
--   { key_taken }       the idempotency key belongs to another ref
--   { erased }          this id belonged to a task that was erased
--   { full }            the tenant has reached `max_queued`
--   { no_memory }       Redis is short of memory
--   { no_flow }         the flow snapshot is missing; the caller stores it and tries again
local ref, digest, flow, entry, view, watch, at, tags, priority, max_queued, dedup_windows,
  idempotency_key, idempotency_window, serial_key, conversation_idle, start_at = named_arguments()
local key, tenant = PREFIX .. 'task:' .. ref, tenant_of(ref)
local size = #entry + #view

local function reply_with_earlier_task(result, earlier_ref)
  return { result, earlier_ref, redis.call('LINDEX', PREFIX .. 'journal:' .. earlier_ref, 0) }
end

local key_record = idempotency_key and PREFIX .. 'idempotency:' .. tenant .. ':' .. idempotency_key
local key_owner = key_record and redis.call('GET', key_record)
local function take_idempotency_key()
  if key_record and not key_owner then
    redis.call('SET', key_record, ref, 'PX', idempotency_window)
  end
end

-- Check whether the id or the idempotency key has been used before.
local merged_into, alias_digest = unpack(redis.call('HMGET', PREFIX .. 'alias:' .. ref, 'ref', 'digest'))
local earlier_digest = alias_digest or redis.call('HGET', key, 'digest')
if earlier_digest then
  if earlier_digest ~= digest then return { 'conflict' } end
  take_idempotency_key()
  return reply_with_earlier_task('repeated', merged_into or ref)
end
if key_owner and key_owner ~= ref then return { 'key_taken' } end
if was_erased(ref) then return { 'erased' } end

-- Check that the task can be stored.
if redis.call('EXISTS', PREFIX .. 'flow:' .. flow) == 0 then return { 'no_flow' } end
if max_queued then
  local queued = redis.call('ZCARD', PREFIX .. 'index:' .. tenant .. ':queued')
  local at_gates = redis.call('SCARD', PREFIX .. 'lined:' .. tenant)
  if queued + at_gates >= tonumber(max_queued) then return { 'full' } end
end
if not reserve_memory(kind_of(ref, tags), size) then return { 'no_memory' } end
take_idempotency_key()

-- Merge the submission into a recent duplicate, or else remember it for later duplicates.
if dedup_windows then
  local windows = cjson.decode(dedup_windows)
  for _, dedup in ipairs(windows) do
    local earlier_ref = dedup.merge and redis.call('GET', PREFIX .. 'recent:' .. tenant .. ':' .. dedup.name)
    if earlier_ref and earlier_ref ~= ref and load_task(earlier_ref) then
      redis.call('SADD', PREFIX .. 'aliases:' .. earlier_ref, ref)
      redis.call('HSET', PREFIX .. 'alias:' .. ref, 'ref', earlier_ref, 'digest', digest)
      return reply_with_earlier_task('merged', earlier_ref)
    end
  end
  for _, dedup in ipairs(windows) do
    redis.call('SET', PREFIX .. 'recent:' .. tenant .. ':' .. dedup.name, ref, 'PX', dedup.window)
  end
end

-- Store the task.
local task = { ref = ref, key = key, seq = redis.call('INCR', PREFIX .. 'seq'), expired_leases = 0 }
redis.call('HSET', key,
  'seq', task.seq, 'digest', digest, 'view', view, 'watch', watch, 'at', at, 'tags', tags, 'size', size)
redis.call('INCR', PREFIX .. 'unfinished')
if priority then
  task.rank = task.seq - priority * 1e12 -- This sorts by priority, and then by acceptance.
  redis.call('HSET', key, 'rank', task.rank)
end
redis.call('RPUSH', PREFIX .. 'journal:' .. ref, entry)
redis.call('ZADD', PREFIX .. 'index:' .. tenant, task.seq, ref)
for _, tag in ipairs(cjson.decode(tags)) do
  redis.call('ZADD', PREFIX .. 'index:' .. tenant .. ':' .. tag, task.seq, ref)
end

-- Schedule the task.
if not serial_key then
  enqueue(task) -- If it has a start time, the worker that claims it parks it until then.
elseif start_at and tonumber(start_at) > now() then
  -- No worker may claim the task before it has joined its serial queue. `blocked` ensures that,
  -- because a commit never wakes a blocked task.
  redis.call('HSET', key,
    'blocked', 1, 'start', start_at, 'joins', serial_key, 'idle', conversation_idle or 0)
  redis.call('ZADD', PREFIX .. 'starts', start_at, starts_member(task))
  set_status(task, 'waiting')
else
  join_serial_queue(task, serial_key, conversation_idle)
end
return { task.status == 'queued' and 'accepted' or 'blocked' }
