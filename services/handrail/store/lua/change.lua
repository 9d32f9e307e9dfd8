-- change: adds to `tool_changes`, a list of every change that admins have made to tools.
-- Replies: 1 | 0 if the list has grown since the change was checked
local key, length, change = P .. 'tool_changes', tonumber(ARGV[1]), ARGV[2]
if redis.call('LLEN', key) ~= length then return 0 end
redis.call('RPUSH', key, change)
return 1
