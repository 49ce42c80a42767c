-- Lists the models that are being served, and their numbers of partitions. With `args.model`, it first keeps
-- that one listed for `args.lifetime` milliseconds, with `args.size` partitions.
-- Returns the models, and each "SIZE MODEL" with the milliseconds since a worker of that size was last live.
local models, sizes = KEYS[1], KEYS[2] -- the only keys: they belong to no queue
local MAX_ABANDONED_MS = 30 * 86400 * 1000 -- jobs can wait in a partition while no worker runs

if args.model then
  redis.call('ZADD', models, 'GT', now + args.lifetime, args.model)
  redis.call('ZREMRANGEBYSCORE', models, '-inf', now)
  keep_for(models, args.lifetime)
  if args.size > 1 then
    redis.call('ZADD', sizes, 'GT', now + args.lifetime, args.size .. ' ' .. args.model)
    redis.call('ZREMRANGEBYSCORE', sizes, '-inf', now - MAX_ABANDONED_MS)
    keep_for(sizes, MAX_ABANDONED_MS)
  end
end
local listed = redis.call('ZRANGE', sizes, 0, -1, 'WITHSCORES')
for i = 2, #listed, 2 do listed[i] = math.max(now - listed[i], 0) end
return {args.model and {} or redis.call('ZRANGEBYSCORE', models, now, '+inf'), listed}
