-- Lists the models that are being served. With ARGV, it keeps one listed for so many milliseconds.
-- This script stands alone, because its key belongs to no queue.
local models, model, lifetime = KEYS[1], ARGV[1], tonumber(ARGV[2])
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

if not model then return redis.call('ZRANGEBYSCORE', models, now, '+inf') end
redis.call('ZADD', models, 'GT', now + lifetime, model)
redis.call('ZREMRANGEBYSCORE', models, '-inf', now)
if redis.call('PTTL', models) < lifetime then redis.call('PEXPIRE', models, lifetime) end
return {}
