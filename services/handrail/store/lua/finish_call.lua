-- Ends a call at its gate: releases its reservation, charges the budgets and updates the breaker.
--
-- The breaker opens when too many of the latest calls have failed. After a pause it allows one
-- trial call at a time, and each success raises that number by one. A failure while the number is
-- still one doubles the pause. The breaker's hash is deleted once it remembers no failure. If the
-- breaker has opened, the gate's wait queue must be empty too.
--
-- Arguments: ref, lease, the call's work id, gate, its duration, tokens used, cost in millionths,
--            the outcome (0 success, 1 failure, '' if it says nothing about the tool or model),
--            how many failures are tolerated, among how many of the latest calls, the first pause
-- Replies: { tasks made runnable, 1 if the breaker has just opened, 1 if the breaker's hash exists,
--            the unit (tokens or cost) of each budget that this call brought to its limit }
local ref, lease, work, gate, duration, tokens, cost, outcome, max_failures, window_calls, first_pause = unpack(ARGV)
local BREAKER_LIFETIME_MS, MAX_PAUSE_FACTOR = 600000, 6
local reservation = release_ended_call(ref, work, lease, duration)
local time, just_opened, spent_units = now(), 0, {}

for _, budget in ipairs(reservation and reservation.budgets or {}) do
  local used, _, period = budget_state(budget, time)
  local total = used + (budget.unit == 'tokens' and tokens or cost)
  redis.call('HSET', PREFIX .. 'budget:' .. budget.name, 'period', period, 'used', total)
  if used < budget.limit and total >= budget.limit then spent_units[#spent_units + 1] = budget.unit end
end

local breaker, degraded = PREFIX .. 'breaker:' .. gate, PREFIX .. 'troubled:' .. tenant_of(ref)
local fields = redis.call('HMGET', breaker, 'recent', 'allow', 'reopens', 'pause')
local outcomes, blocked_until, last_pause = fields[1] or '', tonumber(fields[3]), fields[4]
local trial_calls = tonumber(fields[2]) -- This is nil until the breaker has opened.
-- Once the breaker has opened, a call counts only if it had a reservation and ends after the pause.
if outcome ~= '' and (not trial_calls or (reservation and time >= blocked_until)) then
  outcomes = string.sub(outcomes .. outcome, -window_calls)
  local _, failures = string.gsub(outcomes, '1', '')
  local has_no_backlog = not trial_calls or redis.call('EXISTS', PREFIX .. 'line:' .. gate) == 0
  local max_pause = MAX_PAUSE_FACTOR * first_pause
  if failures > tonumber(max_failures) or (trial_calls == 1 and outcome == '1') then
    local pause = trial_calls == 1 and math.min(2 * last_pause, max_pause) or first_pause
    redis.call('HSET', breaker, 'recent', '', 'allow', 1, 'reopens', time + pause, 'pause', pause)
    just_opened = trial_calls and 0 or 1
  elseif failures == 0 and has_no_backlog then
    redis.call('DEL', breaker)
  else
    redis.call('HSET', breaker, 'recent', outcomes)
    if trial_calls and outcome == '0' then redis.call('HINCRBY', breaker, 'allow', 1) end
  end
  local lifetime = BREAKER_LIFETIME_MS + max_pause
  local breaker_exists = redis.call('PEXPIRE', breaker, lifetime) == 1
  if breaker_exists then
    redis.call('SADD', degraded, gate)
    -- The tenant's pauses are listed in the same set, so it must not expire while there are any.
    if redis.call('EXISTS', PREFIX .. 'pauses:' .. tenant_of(ref)) == 0 then
      redis.call('PEXPIRE', degraded, lifetime)
    end
  else
    redis.call('SREM', degraded, gate)
  end
end
return { wake_waiters(gate), just_opened, redis.call('EXISTS', breaker), spent_units }
