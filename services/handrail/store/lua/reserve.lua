-- reserve: lets one piece of a task's work through a gate, or says why not.
-- Replies: { why, until }, where why is empty for a pass
local task, lease, work, limits = open(ARGV[1]), ARGV[2], ARGV[3], ARGV[4]
local spec, time = cjson.decode(limits), now()
local gate, holds = spec.gate, P .. 'holds:' .. ARGV[1]
-- A worker that has lost its lease reserves nothing, and finds out when it commits.
if not task or task.lease ~= lease then return { 'fenced', 0 } end
if redis.call('HEXISTS', holds, work) == 1 then return { '', 0 } end

local its_turn = task.line == gate
leave_line(task)
local free, why, gives = room(gate, spec, time)
if not its_turn then
  free = redis.call('EXISTS', P .. 'line:' .. gate) == 1 and 0 or free - called(gate, time)
end
if free <= 0 then
  redis.call('HSET', P .. 'specs', gate, limits)
  redis.call('ZADD', P .. 'gates', 'NX', time + LOOK_AGAIN, gate)
  return { why == '' and 'line' or why, gives }
end

redis.call('HDEL', task.key, 'place')
redis.call('HSET', task.key, 'holds', 1)
redis.call('HSET', holds, work, limits)
redis.call('SADD', P .. 'holders:' .. gate, task.ref .. ' ' .. work)
if spec.rate then
  redis.call('ZADD', P .. 'rate:' .. gate, time, redis.call('INCR', P .. 'seq'))
  redis.call('PEXPIRE', P .. 'rate:' .. gate, spec.window)
end
for _, budget in ipairs(spec.budgets or {}) do
  redis.call('HINCRBY', P .. 'budget:' .. budget.name, 'reserved', budget.amount)
end
return { '', 0 }
