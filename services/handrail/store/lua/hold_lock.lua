-- Takes, renews or releases a named lock that expires. The replica that holds a channel's lock is
-- that channel's leader.
-- Arguments: the lock's name, the holder, how long to hold it or 0 to release it
-- Replies: 1 | 0 if the lock has another holder
local key, holder, duration = PREFIX .. 'leader:' .. ARGV[1], ARGV[2], ARGV[3]
if (redis.call('GET', key) or holder) ~= holder then return 0 end
if duration == '0' then redis.call('DEL', key) else redis.call('SET', key, holder, 'PX', duration) end
return 1
