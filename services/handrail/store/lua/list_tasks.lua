-- Lists a tenant's tasks that match a filter, newest first.
-- One run scans a bounded number of tasks, so that a search cannot block Redis. The caller runs the
-- script again from the returned cursor if it needs more. A seq is a task's number in the order of
-- acceptance.
-- Arguments: tenant, the cursor (only lower seqs are listed), the maximum number of tasks, the bytes
--            of views to stop after, accepted since or '', accepted before or '', then the names
--            of the indexes that a task must be in
-- Replies: { the next cursor, or nil at the end; a list of `view_row`s }
local all_tasks = PREFIX .. 'index:' .. ARGV[1]
local cursor, max_count, max_bytes = tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])
local since, before = tonumber(ARGV[5]), tonumber(ARGV[6])
local MAX_SCANNED = 1000
-- A replica sets a task's time shortly before Redis gives it a seq, so times are only roughly in
-- the order of seqs. A search by time widens its range of seqs by this much on each side.
local TIME_MARGIN_MS = 10000

local function accepted_at(ref)
  return tonumber(redis.pcall('HGET', PREFIX .. 'task:' .. ref, 'at')) or 0
end

-- Finds the seq of the last task that was accepted before `time`, by binary search.
local function last_seq_before(time)
  local low, high, seq = 0, redis.call('ZCARD', all_tasks) - 1, 0
  while low <= high do
    local middle = math.floor((low + high) / 2)
    local middle_ref, middle_seq = unpack(redis.call('ZRANGE', all_tasks, middle, middle, 'WITHSCORES'))
    if accepted_at(middle_ref) < time then low, seq = middle + 1, middle_seq else high = middle - 1 end
  end
  return seq
end

-- The smallest index is scanned, and its refs are looked up in the others.
local indexes, smallest = {}, all_tasks
for i = 7, #ARGV do
  local index = all_tasks .. ':' .. ARGV[i]
  indexes[#indexes + 1] = index
  if redis.call('ZCARD', index) <= redis.call('ZCARD', smallest) then smallest = index end
end

local function filter_by_indexes(refs)
  for _, index in ipairs(indexes) do
    if index ~= smallest and #refs > 0 then
      local matching = {}
      for i, score in ipairs(redis.call('ZMSCORE', index, unpack(refs))) do
        if score then matching[#matching + 1] = refs[i] end
      end
      refs = matching
    end
  end
  return refs
end

local function is_in_time_range(ref)
  local at = (since or before) and accepted_at(ref)
  return (not since or at >= since) and (not before or at < before)
end

local max_seq = cursor - 1
if before then max_seq = math.min(max_seq, last_seq_before(before + TIME_MARGIN_MS)) end
local min_seq = (since and last_seq_before(since - TIME_MARGIN_MS) or 0) + 1
local scan_count = (since or before or #indexes > 1) and MAX_SCANNED or max_count
local scanned = redis.call('ZREVRANGEBYSCORE', smallest, max_seq, min_seq, 'LIMIT', 0, scan_count)
local rows, bytes = {}, 0
for _, ref in ipairs(filter_by_indexes(scanned)) do
  if #rows == max_count then break end
  if is_in_time_range(ref) and load_task(ref) then
    local row = view_row(ref)
    local seq, view = row[1], row[3]
    rows[#rows + 1] = row
    bytes = bytes + #view
    if bytes > max_bytes then return { seq, rows } end
  end
end
local next_cursor = #scanned == scan_count and redis.call('ZSCORE', smallest, scanned[scan_count])
return { next_cursor, rows }
