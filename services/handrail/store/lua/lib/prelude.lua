-- Describes the keys, and defines the functions that all scripts share. It comes after atomic.lua.
--
-- Every key begins with PREFIX. That holds a hash tag, so all keys are in one cluster slot.
-- A ref is "<tenant>:<task id>". A seq is a task's number in the order of acceptance. Times and
-- durations are in milliseconds.
--
-- Stored names cannot change, and some differ from the words that the code uses:
--   lane = serial queue     line = wait queue     talk = conversation     holds = reservations
--   letter = outbox message     errand = delivery     troubled = degraded     fault = script error
--
-- Tasks
--   task:<ref>                  hash  the fields that are listed further down
--   journal:<ref>               list  one opaque entry per commit; its length is the task's version
--   flow:<hash>                 text  a flow snapshot
--   index:<tenant>[:<name>]     zset  refs by seq. A name is a status, a tag, or `asking` for the
--                                     tasks that have an open request
--   finished                    zset  refs by when they ended; +inf if exempt from retention
--   unfinished                  text  how many tasks have not ended
--   seq                         text  the counter that seqs and other serial numbers come from
-- Deduplication
--   recent:<tenant>:<name>      text  the latest ref that was accepted in a deduplication window
--   alias:<ref>                 hash  `ref` of the task that this id was merged into, and `digest`
--   aliases:<ref>               set   the refs that were merged into this task
--   idempotency:<tenant>:<key>  text  the ref that an Idempotency-Key was first used for
-- Scheduling
--   ready:<tenant>              zset  runnable refs by rank
--   suspects                    zset  runnable refs of suspects by rank, for all tenants
--   rotation                    zset  tenants with runnable tasks, by claims made / weight
--   running, max_running        hash  by tenant, the leases that are held, and allowed
--   weights                     hash  by tenant, its share of the claims
--   due                         zset  refs by when their timer or lease runs out
--   lane:<tenant>:<key>         list  a serial queue; only its first task may run
--   starts                      zset  delayed tasks by when they join their serial queue
--   talk:<tenant>:<key>         text  the ref of a conversation's latest task
-- Sending
--   outbox                      zset  ids of outbox messages by when to send them again
--   letters                     hash  outbox messages by id
--   errands                     set   the delivery queues that are in use
--   errands:<queue>             zset  refs by when their delivery is due
--   errand:<queue>:<ref>        hash  a delivery's `holder`, its count of `failures`, and `again`
--                                     if a commit asked for it again while it was held
-- Other
--   leader:<name>               text  the holder of a lock, such as a channel's leader
--   generations                 hash  by API key hash, a random string that the key's console
--                                     sessions must match (see store/sessions.py)
--   seal                        text  the secret with which dead letters are signed
--   commands:<tenant>           list  the audit log of operators' commands
--   workers                     hash  by worker id, its description
--   workers:alive               zset  worker ids by when their heartbeat expires
--   health:<tenant>:<period>    hash  counts for the console, as is spend:<tenant>:<period>
--
-- The fields of task:<ref>
--   seq, at, tags, size         its seq, time of acceptance, JSON list of tags and first size in bytes
--   digest                      the hash of the submission's content
--   status, view                the current status, and the view as it was last committed
--   rank                        its sort key if it has a priority; otherwise the seq is used
--   lease, claimed              the current lease, and when the task was last claimed
--   lapses                      how many leases have expired since it last made progress
--   unread                      1 if the last worker put it back (see put_back.lua)
--   watch                       which commits are published, as a `Watch` of store/constants.py
--   draft                       the text of an answer that the model is still writing
--   lane, blocked               its serial queue's key, and 1 until the task is first in it
--   start, joins, idle          for a delayed task: when it joins which serial queue, and the
--                               conversation's idle timeout, or 0 if it is in no conversation
--   talk, previous              its conversation, and the ref of the task before it there
--   line, place, deadline       the gate that it waits at, its sort key there, and when it stops waiting
--   holds                       1 if it may have reservations
--   fault, faults               the script error that parked it, and how many occurred in a row
--
-- The constants that Python needs too, such as WATCH_ALL, come from store/constants.py.

-- A task is a suspect once this many of its leases have expired without progress. Python needs no
-- copy of this number, because claim.lua says which tasks are suspects.
local SUSPECT_AFTER_EXPIRED_LEASES = 2

-- Returns the arguments, with false for each one that was left out. A script calls this as
--   local first, second = named_arguments()
-- Python reads the names from that statement, and sends its keyword arguments in their order.
local function named_arguments()
  local argv = ARGV
  for i = 1, #argv do
    if argv[i] == '' then argv[i] = false end
  end
  return unpack(argv)
end

local cached_now
-- Returns Redis's time, which is the same throughout one run of a script.
local function now()
  if not cached_now then
    local clock = redis.call('TIME')
    cached_now = clock[1] * 1000 + math.floor(clock[2] / 1000)
  end
  return cached_now
end

-- Returns the tenant that a ref or a gate's name begins with.
local function tenant_of(ref)
  return string.match(ref, '^[^:]+')
end

-- Returns the ref of the task that `ref` was merged into, or else `ref` itself.
local function resolve_alias(ref)
  return redis.call('HGET', PREFIX .. 'alias:' .. ref, 'ref') or ref
end

-- Returns a task's scheduling fields, or a false value if there is no such task. A task whose key
-- has the wrong type counts as deleted, so that it cannot fail a script that serves other tasks.
local function load_task(ref)
  local key = PREFIX .. 'task:' .. ref
  local fields = redis.pcall('HMGET', key,
    'seq', 'status', 'lease', 'lapses', 'watch', 'lane', 'blocked', 'rank', 'line', 'holds', 'start', 'faults')
  return fields[1] and {
    ref = ref,
    key = key,
    seq = fields[1],
    status = fields[2],
    lease = fields[3],
    expired_leases = tonumber(fields[4]) or 0,
    watch = tonumber(fields[5]) or 0,
    serial_queue = fields[6],
    blocked = fields[7],
    rank = fields[8],
    waiting_at = fields[9],
    has_reservations = fields[10],
    start = fields[11],
    error_count = fields[12],
  }
end

-- Returns the gates of a task's tenant that are paused, or whose breaker has recorded failures.
local function degraded_gates(ref)
  return redis.call('SMEMBERS', PREFIX .. 'troubled:' .. tenant_of(ref))
end

-- Sets a task's status, and moves the task to that status's index.
local function set_status(task, status)
  if status == task.status then return end
  local index = PREFIX .. 'index:' .. tenant_of(task.ref) .. ':'
  if task.status then redis.call('ZREM', index .. task.status, task.ref) end
  redis.call('ZADD', index .. status, task.seq, task.ref)
  redis.call('HSET', task.key, 'status', status)
  task.status = status
end

local function remove_from_indexes(task)
  local index = PREFIX .. 'index:' .. tenant_of(task.ref)
  redis.call('ZREM', index, task.ref)
  local tags = cjson.decode(redis.call('HGET', task.key, 'tags') or '[]')
  for _, name in ipairs({ task.status, OPEN_REQUESTS_INDEX, unpack(tags) }) do
    redis.call('ZREM', index .. ':' .. name, task.ref)
  end
end

-- Returns the bytes that Redis uses, and the bytes that it may use. Without `maxmemory` it may use
-- half of the machine's memory, because Redis forks to save and the fork can double its size.
local function memory_usage()
  local info = redis.call('INFO', 'memory')
  local function field(name) return tonumber(string.match(info, '\n' .. name .. ':(%d+)')) or 0 end
  local allowed = field('maxmemory') > 0 and field('maxmemory') or field('total_system_memory') / 2
  return field('used_memory'), allowed > 0 and allowed or 2 ^ 53
end

local function is_below_max_running(tenant)
  local max_running = tonumber(redis.call('HGET', PREFIX .. 'max_running', tenant))
  if not max_running then return true end
  return (tonumber(redis.call('HGET', PREFIX .. 'running', tenant)) or 0) < max_running
end

-- Adds a tenant to the front of the rotation, if it has a runnable task and may run another.
-- Joining at the front starves no other tenant: a tenant is removed only when it has come round
-- to the front again, so it cannot jump the queue by leaving and rejoining.
local function join_rotation(tenant)
  local rotation = PREFIX .. 'rotation'
  if redis.call('ZSCORE', rotation, tenant) then return end
  if redis.call('EXISTS', PREFIX .. 'ready:' .. tenant) == 0 or not is_below_max_running(tenant) then return end
  local front_score = redis.call('ZRANGE', rotation, 0, 0, 'WITHSCORES')[2] or 0
  redis.call('ZADD', rotation, front_score - 1e-6, tenant)
end

-- Makes a task runnable. Its status becomes `queued` unless another is given.
local function enqueue(task, status)
  local tenant = tenant_of(task.ref)
  local queue = task.expired_leases >= SUSPECT_AFTER_EXPIRED_LEASES and 'suspects' or 'ready:' .. tenant
  redis.call('ZADD', PREFIX .. queue, task.rank or task.seq, task.ref)
  join_rotation(tenant)
  set_status(task, status or 'queued')
end

-- Returns a task's member in `starts`. The member begins with the seq, so that tasks with the same
-- start time stay in their order of acceptance.
local function starts_member(task)
  return string.format('%016d %s', task.seq, task.ref)
end

-- Appends a task to a serial queue. The task becomes runnable if it is first, and otherwise waits.
-- If `conversation_idle` is given, the queue is a conversation, and the task's `previous` is set to
-- the task before it, unless that one joined longer ago than `conversation_idle`.
local function join_serial_queue(task, serial_key, conversation_idle)
  local tenant = tenant_of(task.ref)
  if conversation_idle then
    local latest_key = PREFIX .. 'talk:' .. tenant .. ':' .. serial_key
    local previous = redis.call('SET', latest_key, task.ref, 'PX', conversation_idle, 'GET')
    redis.call('HSET', task.key, 'talk', serial_key)
    if previous then redis.call('HSET', task.key, 'previous', previous) end
  end
  local serial_queue = 'lane:' .. tenant .. ':' .. serial_key
  redis.call('HSET', task.key, 'lane', serial_queue)
  if redis.call('RPUSH', PREFIX .. serial_queue, task.ref) == 1 then return enqueue(task) end
  redis.call('HSET', task.key, 'blocked', 1)
  set_status(task, 'waiting')
end

-- Returns the fields from which store/views.py builds a task's current view.
local function view_row(ref)
  return redis.call('HMGET', PREFIX .. 'task:' .. ref, 'seq', 'status', 'view', 'draft', 'unread', 'fault', 'start')
end
