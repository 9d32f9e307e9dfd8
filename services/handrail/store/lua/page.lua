-- page: the tasks of an index, newest first. Replies: a list of { seq, status, view, draft }
local index, below, count = unpack(ARGV)
local rows = {}
for i, ref in ipairs(redis.call('ZREVRANGEBYSCORE', P .. 'index:' .. index, below, '-inf', 'LIMIT', 0, count)) do
  rows[i] = redis.call('HMGET', P .. 'task:' .. ref, 'seq', 'status', 'view', 'draft')
end
return rows
