-- put: SET, for what accepted tasks need even when Redis is past its `maxmemory`.
return redis.call('SET', unpack(ARGV))
