-- Estimates how much memory the unfinished tasks will still need, so that accept.lua can refuse a
-- new task before Redis is full. That script includes this file after prelude.lua.
--
-- A kind is one tenant's agent or workflow. A task that is running, queued or waiting at a gate is
-- expected to grow as much as the latest finished tasks of its kind did. Tasks that wait for
-- anything else wake only a few at a time, so each counts for a small fixed amount.
--
--   forecast  hash  in bytes: `free`, `reserved`, and per kind `reserved <kind>` and `growth <kind>`
local MAX_MEMORY_FRACTION = 0.75
local DEFAULT_GROWTH_BYTES, WAITING_GROWTH_BYTES = 16384, 4096
local FORECAST_LIFETIME_MS = 250
local FINISHED_SAMPLE_SIZE, UNFINISHED_SAMPLE_SIZE = 32, 64
-- A kind may always reserve this fraction of the free memory, however much other kinds have reserved.
local GUARANTEED_FRACTION = 1 / 16
local forecast_key = PREFIX .. 'forecast'

-- Returns a task's kind. The first of its tags names its agent or workflow.
local function kind_of(ref, tags)
  return tenant_of(ref) .. ':' .. (tags and cjson.decode(tags)[1] or '')
end

-- Returns, by kind, the mean bytes that recently finished tasks grew by after they were accepted.
-- Each mean includes the default growth as one more sample.
local function growth_by_kind()
  local totals, counts = {}, {}
  local latest = redis.call('ZREVRANGEBYSCORE', PREFIX .. 'finished', '(inf', '-inf', 'LIMIT', 0, FINISHED_SAMPLE_SIZE)
  for _, ref in ipairs(latest) do
    local fields = redis.pcall('HMGET', PREFIX .. 'task:' .. ref, 'tags', 'size')
    local kind, first_size = kind_of(ref, fields[1]), fields[2] or 0
    local size = 0
    for _, key_name in ipairs({ 'task:', 'journal:' }) do
      size = size + (tonumber(redis.pcall('MEMORY', 'USAGE', PREFIX .. key_name .. ref)) or 0)
    end
    totals[kind] = (totals[kind] or DEFAULT_GROWTH_BYTES) + math.max(size - first_size, 0)
    counts[kind] = (counts[kind] or 1) + 1
  end
  local means = {}
  for kind, total in pairs(totals) do means[kind] = math.ceil(total / counts[kind]) end
  return means
end

-- Returns, by kind, the bytes that the unfinished tasks are expected to need. It samples the tasks.
local function reserved_by_kind(growth)
  local reserved = {}
  local unfinished = math.max(redis.call('GET', PREFIX .. 'unfinished') or 0, 1)
  for _, tenant in ipairs(redis.call('HKEYS', PREFIX .. 'weights')) do
    for _, status in ipairs({ 'queued', 'running', 'waiting' }) do
      local index = PREFIX .. 'index:' .. tenant .. ':' .. status
      local count = redis.call('ZCARD', index)
      local sample_size = math.ceil(UNFINISHED_SAMPLE_SIZE * count / unfinished)
      local sample = count > 0 and redis.call('ZRANDMEMBER', index, sample_size) or {}
      for _, ref in ipairs(sample) do
        local fields = redis.pcall('HMGET', PREFIX .. 'task:' .. ref, 'tags', 'line')
        local kind, waiting_at = kind_of(ref, fields[1]), fields[2]
        local bytes = WAITING_GROWTH_BYTES
        if status ~= 'waiting' or waiting_at then bytes = growth[kind] or DEFAULT_GROWTH_BYTES end
        reserved[kind] = (reserved[kind] or 0) + math.ceil(bytes * count / #sample)
      end
    end
  end
  return reserved
end

local function refresh_forecast()
  local growth, total = growth_by_kind(), 0
  for kind, bytes in pairs(growth) do redis.call('HSET', forecast_key, 'growth ' .. kind, bytes) end
  for kind, bytes in pairs(reserved_by_kind(growth)) do
    redis.call('HSET', forecast_key, 'reserved ' .. kind, bytes)
    total = total + bytes
  end
  local used, allowed = memory_usage()
  redis.call('HSET', forecast_key, 'free', math.floor(allowed * MAX_MEMORY_FRACTION) - used, 'reserved', total)
  redis.call('PEXPIRE', forecast_key, FORECAST_LIFETIME_MS)
end

-- Reserves memory for a new task of this kind and size. Returns false if there is not enough.
local function reserve_memory(kind, size)
  local kind_field = 'reserved ' .. kind
  local fields = redis.call('HMGET', forecast_key, 'free', 'reserved', kind_field, 'growth ' .. kind)
  if not fields[1] then
    refresh_forecast()
    fields = redis.call('HMGET', forecast_key, 'free', 'reserved', kind_field, 'growth ' .. kind)
  end
  local growth = fields[4] or DEFAULT_GROWTH_BYTES
  local free = fields[1] - size
  local total_reserved = fields[2] + growth
  local kind_reserved = (fields[3] or 0) + growth
  if total_reserved > free and kind_reserved > free * GUARANTEED_FRACTION then return false end
  redis.call('HSET', forecast_key, 'free', free, 'reserved', total_reserved, kind_field, kind_reserved)
  return true
end
