-- Remembers the ref of every erased task for ever, so that its id cannot be used again.
-- This file is included after prelude.lua in accept.lua and erase.lua.
--
-- To save memory, a ref is stored as a 60-bit hash, in sets that are small enough for Redis to
-- encode as arrays of integers. The sets form a tree: when `erased:<hex digits>` is full, new refs
-- go to one of its 16 children, which has one more digit of the ref's SHA-1 in its name.
local IDS_PER_SET = 512 -- The default of Redis's `set-max-intset-entries`.

-- Returns true if the ref was erased. Otherwise returns false, with the set and the member that
-- would record its erasure.
local function was_erased(ref)
  local hash = redis.sha1hex(ref)
  local high, low = tonumber(string.sub(hash, 21, 30), 16), tonumber(string.sub(hash, 31, 40), 16)
  local member = string.format('%d%09d', 1 + high % 999999999, low % 1e9)
  for depth = 0, 20 do
    local set = PREFIX .. 'erased:' .. string.sub(hash, 1, depth)
    if redis.call('SISMEMBER', set, member) == 1 then return true end
    if redis.call('SCARD', set) < IDS_PER_SET then return false, set, member end
  end
end
