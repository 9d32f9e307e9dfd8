-- Appends to `tool_changes`, the list of all changes that admins have made to tools.
-- Arguments: how many stored changes the new one was validated against, the change as JSON
-- Replies: 1 | 0 if it must be validated again, because a change for the same tenant or for all
--          tenants has been stored since, or because the list has become shorter
local key, validated_count, change = PREFIX .. 'tool_changes', tonumber(ARGV[1]), ARGV[2]
if redis.call('LLEN', key) < validated_count then return 0 end
local tenant = cjson.decode(change).tenant
for _, newer_change in ipairs(redis.call('LRANGE', key, validated_count, -1)) do
  local newer_tenant = cjson.decode(newer_change).tenant
  if newer_tenant == nil or newer_tenant == tenant then return 0 end
end
redis.call('RPUSH', key, change)
return 1
