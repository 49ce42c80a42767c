-- Tells a worker how a partition that is not its own stands: 'needy' if it should come and help, 'empty' if
-- nothing is left there, and otherwise 'served'.
local BACKLOG_AFTER_MS = 500

local has_jobs = redis.call('EXISTS', jobs, paused) > 0
if not has_jobs then return redis.call('EXISTS', finished) == 1 and 'served' or 'empty' end

local first = redis.call('ZRANGE', waiting, 0, 0)[1]
local job = first and load_job(string.sub(first, TICKET_LENGTH + 1))
if (job and now - job.since >= BACKLOG_AFTER_MS) or redis.call('EXISTS', suspects) == 1 then return 'needy' end
for _, other in ipairs(redis.call('ZRANGEBYSCORE', workers, now, '+inf')) do
  if other ~= args.worker and activity_of(other) == 'ready' then return 'served' end
end
return 'needy'
