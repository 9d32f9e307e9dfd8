-- Appends one entry to a task's journal, and makes the scheduling changes that go with it.
--
-- Named arguments. All but the first three are optional.
--   ref             the task
--   version         the length of the journal as the caller knows it
--   move            stay | park | wake | finish (see `Move` in store/journal.py)
--   lease           the lease of the worker that owns the task. A caller without one may append
--                   too, but takes the task away from its owner only by finishing it
--   follows         the id of the commit that must be the last in the journal
--   entry           the journal entry
--   status, view    the task's new status and view
--   due             for `park`: when to wake the task
--   wait_at         for `park`: the gate in whose wait queue the task waits
--   progress        present if the task has made progress, which resets its count of expired leases
--   clear_draft     present if a model request has ended, so its partial answer is out of date
--   asking          1 if the task now has an open request, 0 if it no longer has one
--   reservations    JSON list of { work, gate, deadline }; the entry is appended only if all are granted
--   ended_calls     JSON object of `work` -> duration, for calls whose reservations to release
--   deliveries      JSON list of the queues in which a delivery for this task is now due
--   message_count   how many outbox messages follow the named arguments, each as id, then message
-- Replies
--   { committed, tasks made runnable, watch level, degraded gates }
--   { fenced }                     the task is gone, the lease is lost, or a failover lost entries
--   { conflict, missed entries }   another caller has appended since `version`
--   { refused, index of the reservation from 0, name of the limit, when to retry or 0 }
local RESEND_AFTER_MS = 5000 -- The caller has this long to send an outbox message before others do.

local ref, version, move, lease, follows, entry, status, view, due, wait_at, progress, clear_draft,
  asking, reservations, ended_calls, deliveries, message_count = named_arguments()
local journal, task = PREFIX .. 'journal:' .. ref, load_task(ref)
-- If this script fails for the owner, the task is parked, and the owner's retry is answered `fenced`.
if lease and task and task.lease == lease then park_on_failure(ref) end

-- Calls that have ended release their reservations, even if the commit is turned down.
local runnable = 0
if lease and ended_calls then
  for work, duration in pairs(cjson.decode(ended_calls)) do
    local reservation = release_ended_call(ref, work, lease, duration)
    if reservation then runnable = runnable + wake_waiters(reservation.gate) end
  end
end

-- Check that the caller may append.
local missed = redis.call('LLEN', journal) - version
-- Every entry holds a random commit id, so an equal entry means a retry after a lost reply.
if missed > 0 and entry and redis.call('LINDEX', journal, version) == entry then
  return { 'committed', 0, task.watch, degraded_gates(ref) }
end
-- A journal is shorter than the caller's version only if a failover lost its last entries.
if not task or missed < 0 or (lease and lease ~= task.lease) then return { 'fenced' } end
-- Check `follows` too, because after a failover the journal can have the same length but different
-- entries.
if follows and not string.find(redis.call('LINDEX', journal, version - 1), follows, 1, true) then
  return { 'fenced' }
end
if missed > 0 then return { 'conflict', redis.call('LRANGE', journal, version, -1) } end
if reservations then
  for i, wanted in ipairs(cjson.decode(reservations)) do
    local reason, retry_at = reserve(task, wanted.work, wanted.gate, wanted.deadline)
    if reason then return { 'refused', i - 1, reason, retry_at } end
  end
end

-- Store the entry and what is derived from it.
if entry then redis.call('RPUSH', journal, entry) end
if view then redis.call('HSET', task.key, 'view', view) end
if progress and task.expired_leases > 0 then
  redis.call('HDEL', task.key, 'lapses')
  task.expired_leases = 0
end
if entry and task.error_count then redis.call('HDEL', task.key, 'faults', 'fault') end
if clear_draft and task.watch >= WATCH_ALL then redis.call('HDEL', task.key, 'draft') end
if asking == '1' then
  redis.call('ZADD', PREFIX .. 'index:' .. tenant_of(ref) .. ':' .. OPEN_REQUESTS_INDEX, task.seq, ref)
elseif asking == '0' then
  redis.call('ZREM', PREFIX .. 'index:' .. tenant_of(ref) .. ':' .. OPEN_REQUESTS_INDEX, ref)
end

-- Store what is to be sent.
if message_count then
  for i = #ARGV - 2 * message_count + 1, #ARGV, 2 do
    local id, message = ARGV[i], ARGV[i + 1]
    redis.call('HSET', PREFIX .. 'letters', id, message)
    redis.call('ZADD', PREFIX .. 'outbox', now() + RESEND_AFTER_MS, id)
  end
end
if deliveries then
  for _, queue in ipairs(cjson.decode(deliveries)) do
    local delivery = PREFIX .. 'errand:' .. queue .. ':' .. ref
    if redis.call('HEXISTS', delivery, 'holder') == 1 then
      -- The holder may have read the journal before this entry, so the delivery must run again.
      redis.call('HSET', delivery, 'again', 1)
    else
      redis.call('ZADD', PREFIX .. 'errands:' .. queue, now(), ref)
      redis.call('SADD', PREFIX .. 'errands', queue)
      redis.call('PUBLISH', PREFIX .. DELIVERIES_CHANNEL, '')
    end
  end
end

-- Move the task.
local owned_by_another = not lease and task.lease
if owned_by_another then redis.call('PUBLISH', PREFIX .. NUDGES_CHANNEL, ref) end
if move == 'finish' then
  runnable = runnable + unschedule(task)
  set_status(task, status)
  if redis.call('ZADD', PREFIX .. 'finished', 'NX', now(), ref) == 1 then
    redis.call('DECR', PREFIX .. 'unfinished')
  end
  if task.serial_queue then
    redis.call('HDEL', task.key, 'lane', 'blocked')
    redis.call('LREM', PREFIX .. task.serial_queue, 1, ref)
    local next_ref = redis.call('LINDEX', PREFIX .. task.serial_queue, 0)
    local next_task = next_ref and load_task(next_ref)
    if next_task and next_task.blocked then
      redis.call('HDEL', next_task.key, 'blocked')
      enqueue(next_task)
      runnable = runnable + 1
    end
  end
elseif move == 'park' then
  runnable = runnable + unschedule(task)
  set_status(task, status)
  if wait_at then
    runnable = runnable + join_wait_queue(task, wait_at)
  elseif due then
    redis.call('ZADD', PREFIX .. 'due', due, ref)
  end
elseif move == 'wake' and not owned_by_another and not task.blocked then
  runnable = runnable + unschedule(task) + 1
  enqueue(task, status)
elseif status == 'undoing' or (status == 'running' and task.lease) then
  set_status(task, status)
end

-- Notify the task's watchers.
if move == 'park' or move == 'finish' then
  if task.watch >= WATCH_PARK_OR_FINISH then
    redis.call('PUBLISH', PREFIX .. CHANGES_CHANNEL, ref .. '\n' .. (view or ''))
  end
elseif task.watch >= WATCH_ALL then
  redis.call('PUBLISH', PREFIX .. CHANGES_CHANNEL, ref)
end
return { 'committed', runnable, task.watch, degraded_gates(ref) }
