-- Adds to the counts that the console charts.
-- Arguments: for each count, its key without the prefix, its field, the amount, and the key's lifetime
-- Replies: nothing
for i = 1, #ARGV, 4 do
  local key_name, field, amount, lifetime = unpack(ARGV, i, i + 3)
  redis.call('HINCRBY', PREFIX .. key_name, field, amount)
  redis.call('PEXPIRE', PREFIX .. key_name, lifetime)
end
