#!lua flags=allow-oom
-- Makes a script all-or-nothing. This file comes first in every script.
--
-- Redis keeps the earlier writes of a script that fails. So this file shadows `redis.call` with a
-- version that logs how to undo each write, and rolls back on an error. Scripts obey two rules:
--   1. A ZADD, ZREM, SADD, SREM or RPUSH names only one member.
--   2. DEL and changes of expiry are not rolled back, so a script does its important DELs last.
--
-- `allow-oom` lets accepted tasks finish even when Redis is past `maxmemory`. Memory is protected
-- by accept.lua, which refuses new tasks.
local PREFIX = KEYS[1] -- The namespace's key prefix. It is the only key that a script is given.
local real_redis = redis
local undo_log, pending_publishes, last_key = {}, {}, nil

-- These kinds of key are the only record of something, such as a taken id or a pause. If one has
-- the wrong type, the script fails instead of moving the key aside and carrying on without it.
local IRREPLACEABLE_KEYS =
  ' task journal alias aliases idempotency erased flow lane pauses seal tool_changes commands '

local function on_rollback(...)
  undo_log[#undo_log + 1] = { ... }
end

local function restore_fields_on_rollback(key, ...)
  local fields = { ... }
  for i, old in ipairs(real_redis.call('HMGET', key, ...)) do
    if old then on_rollback('HSET', key, fields[i], old) else on_rollback('HDEL', key, fields[i]) end
  end
end

-- Returns the names out of `name, value, name, value, ...`.
local function field_names(name, _, ...)
  if name then return name, field_names(...) end
end

-- Runs a command as `redis.call` does, and logs how to undo it.
local function undoable_call(...)
  local command, key, first_argument = ...
  last_key = key
  if command == 'HSET' or command == 'HSETNX' or command == 'HINCRBY' then
    restore_fields_on_rollback(key, field_names(select(3, ...)))
  elseif command == 'HDEL' then
    restore_fields_on_rollback(select(2, ...))
  elseif command == 'ZADD' or command == 'ZREM' or command == 'ZINCRBY' then
    local member = select(-1, ...)
    local old = real_redis.call('ZSCORE', key, member)
    if not old and command == 'ZREM' then return 0 end
    if old then on_rollback('ZADD', key, old, member) else on_rollback('ZREM', key, member) end
  elseif command == 'SET' or command == 'INCR' or command == 'DECR' then
    local old = real_redis.call('GET', key)
    if old then on_rollback('SET', key, old, 'KEEPTTL') else on_rollback('DEL', key) end
  elseif command == 'LREM' then
    local member = select(-1, ...)
    local index = real_redis.call('LPOS', key, member)
    local next_member = index and real_redis.call('LINDEX', key, index + 1)
    if next_member then
      on_rollback('LINSERT', key, 'BEFORE', next_member, member)
    elseif index then
      on_rollback('RPUSH', key, member)
    end
  elseif command == 'PUBLISH' then
    -- A PUBLISH cannot be undone, so it is put off until the script has succeeded.
    pending_publishes[#pending_publishes + 1] = { ... }
    return 0
  end

  local reply = real_redis.call(...)
  if command == 'RPUSH' then
    on_rollback('RPOP', key)
  elseif reply == 1 and (command == 'SADD' or command == 'SREM') then
    on_rollback(command == 'SADD' and 'SREM' or 'SADD', key, first_argument)
  elseif command == 'ZPOPMIN' and reply[1] then
    on_rollback('ZADD', key, reply[2], reply[1])
  end
  return reply
end

local redis = { call = undoable_call, pcall = real_redis.pcall, sha1hex = real_redis.sha1hex }

-- Runs `body` and returns true and its reply. If `body` fails, rolls its writes back and returns
-- false and the error.
local function transact(body)
  local ok, reply = pcall(body)
  if ok then
    -- Notifications are only hints, so the script succeeds even if an ACL forbids PUBLISH.
    for _, publish in ipairs(pending_publishes) do real_redis.pcall(unpack(publish)) end
  else
    for i = #undo_log, 1, -1 do real_redis.pcall(unpack(undo_log[i])) end
    reply = type(reply) == 'table' and reply.err or tostring(reply)
  end
  undo_log, pending_publishes = {}, {}
  return ok, reply
end

-- A script may set this to a function that runs after a rollback. The function sets aside the
-- task or gate that caused the failure, so that a second run can succeed. It is given the error,
-- and returns a description of what it did, for the log.
local on_failure

-- Renames a key of the wrong type, and returns a description of that for the log. Such a key was
-- not written by Handrail, and would fail every script that uses its name.
local function move_aside(key)
  local name = string.sub(key, #PREFIX + 1)
  if PREFIX .. name ~= key then return end
  local kind = string.match(name, '^[^:]*')
  if string.find(IRREPLACEABLE_KEYS, ' ' .. kind .. ' ', 1, true) then return end
  local new_key = PREFIX .. 'damaged:' .. real_redis.call('TIME')[1] .. ':' .. name
  return real_redis.pcall('RENAME', key, new_key).ok and 'the key was renamed to ' .. new_key
end

-- Runs a script's body and returns its reply. If the body fails, the reply is an error that begins:
--   REPAIRED  The cause was set aside, so the caller should run the script again.
--   REVERSED  The writes were rolled back, and another run would fail in the same way.
local function atomically(body)
  local ok, reply = transact(body)
  if ok then return reply end
  local problem = reply .. ' (last key: ' .. tostring(last_key) .. ')'
  local repair
  if string.find(reply, 'WRONGTYPE', 1, true) then repair = move_aside(last_key) end
  if not repair and on_failure then
    local repaired, description = transact(function() return on_failure(problem) end)
    repair = repaired and description
  end
  if repair then return real_redis.error_reply('REPAIRED ' .. problem .. '; ' .. repair) end
  return real_redis.error_reply('REVERSED ' .. problem)
end
