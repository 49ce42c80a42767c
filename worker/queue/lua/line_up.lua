-- Lines up the submits of a tenant that has a cap, since no script can count its replies in all partitions.
-- Puts `args.ticket` in line unless it is there, and returns how many jobs the submits before it bring.
-- A ticket starts with that number. The line is in the queue's slot.
local line = prefix .. ADMITTING_KEY .. args.tenant

redis.call('ZREMRANGEBYSCORE', line, '-inf', string.format('%.0f', microseconds - 1000 * args.lifetime))
if not redis.call('ZSCORE', line, args.ticket) then
  local last = tonumber(redis.call('ZRANGE', line, -1, -1, 'WITHSCORES')[2]) or 0
  redis.call('ZADD', line, string.format('%.0f', math.max(tonumber(microseconds), last + 1)), args.ticket)
  keep_for(line, args.lifetime)
end
local ahead = 0
for _, ticket in ipairs(redis.call('ZRANGE', line, 0, redis.call('ZRANK', line, args.ticket))) do
  if ticket ~= args.ticket then ahead = ahead + string.match(ticket, '^%d+') end
end
return ahead
