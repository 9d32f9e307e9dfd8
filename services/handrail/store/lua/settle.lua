-- settle: ends a piece of work. Charges what it used, and tells the breaker: 0 well, 1 badly, or
-- empty if the outcome says nothing of the service.
-- Replies: { tasks made runnable, the breaker has just opened, it remembers a failure,
--            units whose budget was just spent }
local ref, lease, work, gate, took, tokens, cost, outcome, tolerated, last, first_pause = unpack(ARGV)
local hold, time, opened, spent = end_call(ref, work, lease, took), now(), 0, {}
local FORGET_AFTER = 600000

for _, budget in ipairs(hold and hold.budgets or {}) do
  local used, _, period = budget_of(budget, time)
  local total = used + (budget.unit == 'tokens' and tokens or cost)
  redis.call('HSET', P .. 'budget:' .. budget.name, 'period', period, 'used', total)
  if used < budget.limit and total >= budget.limit then spent[#spent + 1] = budget.unit end
end

local key, troubled = P .. 'breaker:' .. gate, P .. 'troubled:' .. tenant_of(ref)
local f = redis.call('HMGET', key, 'recent', 'allow', 'reopens', 'pause')
local allow = tonumber(f[2])
-- Once it is open, only the calls that it let through count.
if outcome ~= '' and (not allow or (hold and time >= tonumber(f[3]))) then
  local recent = string.sub((f[1] or '') .. outcome, -last)
  local _, failures = string.gsub(recent, '1', '')
  local drained = not allow or redis.call('EXISTS', P .. 'line:' .. gate) == 0
  if failures > tonumber(tolerated) or (allow == 1 and outcome == '1') then
    local pause = allow == 1 and math.min(2 * f[4], 6 * first_pause) or first_pause
    redis.call('HSET', key, 'recent', '', 'allow', 1, 'reopens', time + pause, 'pause', pause)
    opened = allow and 0 or 1
  elseif failures == 0 and drained then
    redis.call('DEL', key)
  else
    redis.call('HSET', key, 'recent', recent)
    if allow and outcome == '0' then redis.call('HINCRBY', key, 'allow', 1) end
  end
  local keep = FORGET_AFTER + 6 * first_pause
  if redis.call('PEXPIRE', key, keep) == 1 then
    redis.call('SADD', troubled, gate)
    -- A pause stands in the same set, and must not run out.
    if redis.call('EXISTS', P .. 'pauses:' .. tenant_of(ref)) == 0 then redis.call('PEXPIRE', troubled, keep) end
  else
    redis.call('SREM', troubled, gate)
  end
end
return { call_next(gate), opened, redis.call('EXISTS', key), spent }
