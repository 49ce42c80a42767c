-- Tells idle readers how their replies stand, and ends those that no worker will end in time.
-- ARGV: the default retention, then reply ids. Returns for each: 'waiting', 'running', 'ended' or
-- 'gone', the log's length, the attempt of its last entry, and how many jobs are ahead.
local default_retention = tonumber(ARGV[1])

local function locate(id)
  local job = load_job(id)
  if not job then return nil end
  if job.attempt ~= NOBODY then
    local worker = string.sub(job.attempt, 1, WORKER_ID_LENGTH)
    if redis.call('ZSCORE', held, job.attempt .. id) and redis.call('ZSCORE', workers, worker) then
      return 'running', 0
    end
    return nil
  end
  if redis.call('ZSCORE', suspects, job.ticket .. id) then return 'waiting', 0 end
  local ahead = redis.call('ZRANK', waiting, job.ticket .. id)
  return ahead and 'waiting', ahead
end

local function check(id, reply, log)
  if redis.call('EXISTS', reply) == 0 then
    erase(id, reply, log)
    return {'gone', 0, '', 0}
  end
  local fields = redis.call('HMGET', reply, 'finished', 'deadline')
  local status, ahead = 'ended', 0
  if not fields[1] then
    status, ahead = locate(id)
    local verdict = not status and 'lost' or (fields[2] and tonumber(fields[2]) <= now and 'expired')
    if verdict then
      end_with_verdict(id, reply, log, verdict, default_retention)
      status, ahead = 'ended', 0
    end
  end
  local length = redis.call('XLEN', log)
  if status == 'ended' and length == 0 then status = 'gone' end
  return {status, length, last_attempt(log), ahead}
end

local results = {}
for i = 2, #ARGV do results[i - 1] = check(ARGV[i], reply_keys(i - 1)) end
return results
