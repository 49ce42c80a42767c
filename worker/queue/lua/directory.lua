-- Lists the models that are being served, or keeps one listed for `args.lifetime` milliseconds.
local models = KEYS[1] -- the only key: it belongs to no queue

if not args.model then return redis.call('ZRANGEBYSCORE', models, now, '+inf') end
redis.call('ZADD', models, 'GT', now + args.lifetime, args.model)
redis.call('ZREMRANGEBYSCORE', models, '-inf', now)
keep_for(models, args.lifetime)
