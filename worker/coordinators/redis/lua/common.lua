-- What every script shares. KEYS are the queue's, then a hash and a log for each reply.
-- Requests and events are never parsed here: cjson would round seeds and turn [] into {}.
local jobs, waiting, suspects, held, turns = KEYS[1], KEYS[2], KEYS[3], KEYS[4], KEYS[5]
local workers, roster, missing, state = KEYS[6], KEYS[7], KEYS[8], KEYS[9]
local finished, poisoned = KEYS[10], KEYS[11]
local prefix = string.sub(jobs, 1, -#'jobs' - 1)

local NOBODY = '-'
local FRONT = 0 -- the score of a job that was handed over
local SUSPECT_AFTER = 2 -- deaths; see suspicion.py
local WORKER_ID_LENGTH, ATTEMPT_ID_LENGTH, TICKET_LENGTH = 10, 20, 16

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local microseconds = clock[1] .. string.format('%06d', tonumber(clock[2]))

local function reply_keys(index)
  return KEYS[10 + 2 * index], KEYS[11 + 2 * index]
end

local function announce(channel, message)
  redis.call('SPUBLISH', prefix .. channel, message)
end

local function load_job(id)
  local record = redis.call('HGET', jobs, id)
  if not record then return nil end
  local ticket, lane, deaths, strikes, attempt = string.match(record, '(%S+) (%S+) (%d+) (%d+) (%S+)')
  return {
    id = id, ticket = ticket, lane = lane, attempt = attempt,
    deaths = tonumber(deaths), strikes = tonumber(strikes),
  }
end

local function save_job(job)
  local record = table.concat({job.ticket, job.lane, job.deaths, job.strikes, job.attempt}, ' ')
  redis.call('HSET', jobs, job.id, record)
end

-- Members of `held` are an attempt id and a reply id, and attempt ids start with the worker's.
local function held_by(worker)
  return redis.call('ZRANGEBYLEX', held, '[' .. worker, '(' .. worker .. '~')
end

-- Takes a job out of whichever line or hands it is in.
local function lift(job)
  if job.attempt ~= NOBODY then
    redis.call('ZREM', held, job.attempt .. job.id)
    job.attempt = NOBODY
    return
  end
  local member = job.ticket .. job.id
  redis.call('ZREM', suspects, member)
  local score = tonumber(redis.call('ZSCORE', waiting, member))
  if not score then return end
  redis.call('ZREM', waiting, member)
  if redis.call('EXISTS', waiting) == 0 then
    redis.call('DEL', turns)
  elseif score ~= FRONT and redis.call('HINCRBY', turns, 'count:' .. job.lane, -1) <= 0 then
    redis.call('HDEL', turns, 'count:' .. job.lane, 'last:' .. job.lane)
  end
end

local function hand_over(job)
  lift(job)
  save_job(job)
  if job.deaths >= SUSPECT_AFTER then
    redis.call('ZADD', suspects, job.deaths, job.ticket .. job.id)
  else
    redis.call('ZADD', waiting, FRONT, job.ticket .. job.id)
  end
  announce('work', '')
end

-- Forgets a worker, and hands over its jobs. A death counts against each of them.
local function dismiss(worker, died)
  local members = held_by(worker)
  for _, member in ipairs(members) do
    redis.call('ZREM', held, member)
    local job = load_job(string.sub(member, ATTEMPT_ID_LENGTH + 1))
    if job then
      if died then
        job.deaths = job.deaths + 1
        if #members == 1 then job.strikes = job.strikes + 1 end
      end
      hand_over(job)
    end
  end
  redis.call('ZREM', workers, worker)
  redis.call('HDEL', roster, worker)
  redis.call('HDEL', missing, worker)
end

-- What is known of workers lasts while there are jobs, and otherwise until the last lease ends.
local function tidy()
  local busy = redis.call('EXISTS', jobs) == 1
  local last_lease = not busy and tonumber(redis.call('ZRANGE', workers, -1, -1, 'WITHSCORES')[2])
  for _, key in ipairs({workers, roster, missing, state}) do
    if busy then
      redis.call('PERSIST', key)
    elseif last_lease and last_lease > now then
      redis.call('PEXPIREAT', key, last_lease)
    else
      redis.call('DEL', key)
    end
  end
end

local function keep_for(key, retention)
  if redis.call('PTTL', key) < retention then redis.call('PEXPIRE', key, retention) end
end

-- Takes a job off the queue. With a reason, its worker is told to stop.
local function retire(id, reason)
  local job = load_job(id)
  if not job then return end
  if reason and job.attempt ~= NOBODY then
    announce('worker:' .. string.sub(job.attempt, 1, WORKER_ID_LENGTH), job.attempt .. reason)
  end
  lift(job)
  redis.call('HDEL', jobs, id)
  tidy()
end

-- Removes every trace of a reply.
local function erase(id, reply, log)
  retire(id, 'cancelled')
  local entry = redis.call('HGET', reply, 'finished')
  if entry and redis.call('EXISTS', finished) == 1 then
    redis.call('XDEL', finished, entry)
    if redis.call('XLEN', finished) == 0 then redis.call('DEL', finished) end
  end
  redis.call('ZREM', poisoned, id)
  redis.call('DEL', reply, log)
end

-- Starts the retention of a reply whose log has its last entry, and lists it as finished.
local function archive(id, reply, log, retention)
  if redis.call('EXISTS', finished) == 0 then
    redis.call('PUBLISH', string.match(prefix, '^[^:]+') .. ':queues', finished)
  end
  local oldest = string.format('%.0f', now - math.max(retention, redis.call('PTTL', finished)))
  redis.call('HSET', reply, 'finished', redis.call('XADD', finished, 'MINID', oldest, '*', 'id', id))
  keep_for(finished, retention)
  redis.call('PEXPIRE', reply, retention)
  redis.call('PEXPIRE', log, retention)
end

-- False if the log was tampered with, so that its ids no longer count its entries.
local function add_entry(log, number, author, kind, payload)
  return type(redis.pcall('XADD', log, number .. '-0', 'by', author, kind, payload)) == 'string'
end

local function last_attempt(log)
  local entry = redis.call('XREVRANGE', log, '+', '-', 'COUNT', 1)[1]
  return entry and string.match(entry[2][2], '^[^<]*') or ''
end

-- Ends a reply without its worker. Readers make the final event from the verdict and the log.
local function rule(id, reply, log, verdict, default_retention)
  local retention = tonumber(redis.call('HGET', state, 'retention')) or default_retention
  local author = microseconds .. '<' .. last_attempt(log)
  if add_entry(log, redis.call('XLEN', log) + 1, author, 'verdict', verdict) then
    retire(id, verdict)
    archive(id, reply, log, retention)
    if verdict == 'poison' then
      redis.call('ZREMRANGEBYSCORE', poisoned, '-inf', now)
      redis.call('ZADD', poisoned, now + retention, id)
      keep_for(poisoned, retention)
    end
  else
    erase(id, reply, log)
  end
  announce('news', id)
end

