-- renew: extends leases. After their length come pairs of ref and lease.
-- Replies: for each, the task's version, or -1 if the lease is lost
local expiry, versions = now() + ARGV[1], {}
for i = 2, #ARGV, 2 do
  local ref, version = ARGV[i], -1
  if redis.call('HGET', P .. 'task:' .. ref, 'lease') == ARGV[i + 1] then
    redis.call('ZADD', P .. 'due', expiry, ref)
    version = redis.call('LLEN', P .. 'journal:' .. ref)
  end
  versions[#versions + 1] = version
end
return versions
