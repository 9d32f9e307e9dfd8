-- lead: takes or renews the lead of a channel. A length of 0 gives it up.
-- Replies: 1 | 0 if another leads
local key, replica, length = P .. 'leader:' .. ARGV[1], ARGV[2], ARGV[3]
if (redis.call('GET', key) or replica) ~= replica then return 0 end
if length == '0' then redis.call('DEL', key) else redis.call('SET', key, replica, 'PX', length) end
return 1
