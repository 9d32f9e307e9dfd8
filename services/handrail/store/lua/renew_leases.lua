-- Extends a worker's leases.
-- Arguments: the new duration, then a ref and its lease for each task
-- Replies: a list with each task's version, or -1 where the lease is lost
local expires_at, versions = now() + ARGV[1], {}
for i = 2, #ARGV, 2 do
  local ref, lease, version = ARGV[i], ARGV[i + 1], -1
  -- With `pcall`, one task's damaged keys cannot cost the other tasks their leases.
  if redis.pcall('HGET', PREFIX .. 'task:' .. ref, 'lease') == lease then
    redis.call('ZADD', PREFIX .. 'due', expires_at, ref)
    version = tonumber(redis.pcall('LLEN', PREFIX .. 'journal:' .. ref)) or -1
  end
  versions[#versions + 1] = version
end
return versions
