-- What every script shares. KEYS are the queue's, then a hash and a log for each reply.
-- Requests and events are never parsed here: cjson would round seeds and turn [] into {}.
local jobs, waiting, suspects, held, turns = KEYS[1], KEYS[2], KEYS[3], KEYS[4], KEYS[5]
local workers, roster, missing, state = KEYS[6], KEYS[7], KEYS[8], KEYS[9]
local finished, poisoned, by_needs, tenants, idle = KEYS[10], KEYS[11], KEYS[12], KEYS[13], KEYS[14]
local deadlines = KEYS[15]
local prefix = string.sub(jobs, 1, -#'jobs' - 1)

local NOBODY = '-'
local FRONT = 0 -- the score of a job that was handed over
local SUSPECT_AFTER = 2 -- deaths; see poison.py
local WORKER_ID_LENGTH, ATTEMPT_ID_LENGTH, TICKET_LENGTH, TOOL_LENGTH = 10, 20, 16, 12

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local microseconds = clock[1] .. string.format('%06d', tonumber(clock[2]))

local function reply_keys(index)
  return KEYS[14 + 2 * index], KEYS[15 + 2 * index]
end

local function announce(channel, message)
  return redis.call('SPUBLISH', prefix .. channel, message)
end

local function load_job(id)
  local record = redis.call('HGET', jobs, id)
  if not record then return nil end
  local ticket, priority, tenant, needs, since, deaths, strikes, attempt =
    string.match(record, '(%d+) (%d+) (%S+) (%S+) (%d+) (%d+) (%d+) (%S+)')
  return {
    id = id, ticket = ticket, priority = priority, tenant = tenant, needs = needs, attempt = attempt,
    since = tonumber(since), deaths = tonumber(deaths), strikes = tonumber(strikes),
  }
end

local function save_job(job)
  local fields = {job.ticket, job.priority, job.tenant, job.needs, job.since, job.deaths, job.strikes, job.attempt}
  redis.call('HSET', jobs, job.id, table.concat(fields, ' '))
end

local function lane_of(job)
  return job.priority .. ':' .. job.tenant
end

-- Whether the worker's subscription was seen to work, what it is doing, and its tools.
local function read_roster(worker)
  return string.match(redis.call('HGET', roster, worker) or '', '^(%S+) (%S+) (%S+)')
end

-- A set of tools is the digests of their names, sorted, each followed by a comma, or '-' if empty.
-- Returns where the first of `needs` that `tools` lacks ends, or nil.
local function first_lacking(needs, tools)
  for last = TOOL_LENGTH + 1, #needs, TOOL_LENGTH + 1 do
    if not string.find(tools, string.sub(needs, last - TOOL_LENGTH, last), 1, true) then return last end
  end
end

-- `by_needs` is `waiting` again, sorted by text, so that jobs with the same needs stand together.
local function line_entry(job, score)
  return string.format('%s %015.0f%s%s', job.needs, score, job.ticket, job.id)
end

local function enqueue(job, score)
  redis.call('ZADD', waiting, score, job.ticket .. job.id)
  redis.call('ZADD', by_needs, 0, line_entry(job, score))
end

-- Members of `held` are an attempt id and a reply id, and attempt ids start with the worker's.
local function held_by(worker)
  return redis.call('ZRANGEBYLEX', held, '[' .. worker, '(' .. worker .. '~')
end

-- Takes a job out of whichever line or hands it is in.
local function dequeue(job)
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
  redis.call('ZREM', by_needs, line_entry(job, score))
  if redis.call('EXISTS', waiting) == 0 then
    redis.call('DEL', turns, by_needs)
  elseif score ~= FRONT and redis.call('HINCRBY', turns, 'count:' .. lane_of(job), -1) <= 0 then
    redis.call('HDEL', turns, 'count:' .. lane_of(job), 'last:' .. lane_of(job))
  end
end

-- Wakes the least busy worker that is waiting for a job. Waking them all would cost a claim for each
-- worker and job. If that one fails to come, the others find the job when they renew their leases.
local function call_worker(job)
  local CANDIDATES = 8
  local candidates = job.deaths < SUSPECT_AFTER and redis.call('ZRANGE', idle, 0, CANDIDATES - 1)
  for _, worker in ipairs(candidates or {}) do
    local _, _, tools = read_roster(worker)
    if not first_lacking(job.needs, tools or '') then
      redis.call('ZREM', idle, worker)
      if announce('worker:' .. worker, '') > 0 then return end
    end
  end
  if not candidates or #candidates == CANDIDATES then announce('work', '') end
end

local function hand_over(job)
  dequeue(job)
  job.since = now
  save_job(job)
  if job.deaths >= SUSPECT_AFTER then
    redis.call('ZADD', suspects, job.deaths, job.ticket .. job.id)
  else
    enqueue(job, FRONT)
  end
  call_worker(job)
end

-- Forgets a worker, and hands over its jobs. A death counts against each of them.
local function dismiss(worker, died)
  redis.call('ZREM', idle, worker)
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
  if not busy then redis.call('DEL', waiting, by_needs, suspects, held, turns, tenants) end -- in case of eviction
  local last_lease = not busy and tonumber(redis.call('ZRANGE', workers, -1, -1, 'WITHSCORES')[2])
  for _, key in ipairs({workers, roster, missing, idle, state}) do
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
  redis.call('ZREM', deadlines, id)
  local job = load_job(id)
  if not job then return end
  if reason and job.attempt ~= NOBODY then
    announce('worker:' .. string.sub(job.attempt, 1, WORKER_ID_LENGTH), job.attempt .. reason)
  end
  dequeue(job)
  redis.call('HDEL', jobs, id)
  if redis.call('HINCRBY', tenants, job.tenant, -1) <= 0 then redis.call('HDEL', tenants, job.tenant) end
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
local function end_with_verdict(id, reply, log, verdict, default_retention)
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

