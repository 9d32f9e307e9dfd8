-- reserve: lets one piece of a task's work through a gate, or says why not.
-- Replies: { why, until }, where why is empty for a pass
local task, lease, work, limits, deadline = open(ARGV[1]), unpack(ARGV, 2)
local spec, time = cjson.decode(limits), now()
local gate, holds = spec.gate, P .. 'holds:' .. ARGV[1]
-- A worker that has lost its lease reserves nothing, and finds out when it commits.
if not task or task.lease ~= lease then return { 'fenced', 0 } end
if redis.call('HEXISTS', holds, work) == 1 then return { '', 0 } end

local its_turn = task.line == gate
local ahead = its_turn and 0 or redis.call('ZCARD', P .. 'line:' .. gate)
local free, why, gives = room(gate, spec, time)
if not its_turn then free = ahead > 0 and 0 or free - called(gate, time) end
if its_turn or free > 0 then leave_line(task) end
if free <= 0 then
  if why == 'rate' then gives = math.max(gives, time) + math.floor(ahead / spec.rate) * spec.window end
  redis.call('HSET', task.key, 'deadline', deadline)
  redis.call('HSET', P .. 'specs', gate, limits)
  redis.call('ZADD', P .. 'gates', 'NX', time + LOOK_AGAIN, gate)
  return { why == '' and 'line' or why, gives }
end

redis.call('HDEL', task.key, 'place')
redis.call('HSET', task.key, 'holds', 1)
redis.call('SADD', P .. 'holders:' .. gate, task.ref .. ' ' .. work)
if spec.rate then
  spec.ticket = redis.call('INCR', P .. 'seq')
  log_call(spec, time + spec.transit)
end
redis.call('HSET', holds, work, cjson.encode(spec))
for _, budget in ipairs(spec.budgets or {}) do
  redis.call('HINCRBY', P .. 'budget:' .. budget.name, 'reserved', budget.amount)
end
return { '', 0 }
