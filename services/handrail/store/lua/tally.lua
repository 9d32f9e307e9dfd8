-- tally: adds to figures. The arguments are fours of key, field, amount and how long to keep the key.
for i = 1, #ARGV, 4 do
  redis.call('HINCRBY', P .. ARGV[i], ARGV[i + 1], ARGV[i + 2])
  redis.call('PEXPIRE', P .. ARGV[i], ARGV[i + 3])
end
