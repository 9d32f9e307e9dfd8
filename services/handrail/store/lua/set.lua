-- Runs SET. It is a script because only scripts may write when Redis is past `maxmemory`, and
-- accepted tasks must still be able to finish then.
-- Arguments and replies: those of SET
return redis.call('SET', unpack(ARGV))
