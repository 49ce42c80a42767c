-- Makes submit.lua send clients to the directory for `args.lifetime` milliseconds. So a client of a model
-- without partitions never has to ask.
if redis.call('EXISTS', state) == 1 then redis.call('HSET', state, 'partitioned', now + args.lifetime) end
