-- Fails unless this user may run the commands that the limiters need, on a server that takes writes.
local key = KEYS[1]
redis.call('TIME')
redis.call('EXISTS', key)
redis.call('SET', key, '', 'PX', 1000)
redis.call('SETRANGE', key, 0, '1')
redis.call('GET', key)
redis.call('MGET', key)
redis.call('GETRANGE', key, 0, 0)
return redis.call('PEXPIRE', key, 0)
