-- What every script shares. scripts.py puts the names of layout.py before this file.
-- KEYS are the queue's, then a hash and a log for each reply. ARGV[1] is the arguments by name, as
-- JSON. Requests and events follow it, and are never parsed: cjson would round seeds and turn [] into {}.
local args = cjson.decode(ARGV[1])
local by_needs = lines
local prefix = string.match(KEYS[1], '^.*:')

local NOBODY = '-' -- the attempt of a job that no worker holds
local FRONT = 0 -- the score of a job that was handed over
local TICKET_LENGTH = 16

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local microseconds = clock[1] .. string.format('%06d', tonumber(clock[2]))

local function reply_keys(index)
  return KEYS[QUEUE_KEY_COUNT + 2 * index - 1], KEYS[QUEUE_KEY_COUNT + 2 * index]
end

local function announce(channel, message)
  return redis.call('SPUBLISH', prefix .. channel, message)
end

-- Every release rewrites a record with exactly these eight fields. Keep anything more beside it.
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

-- Tenants take turns within each priority.
local function lane_of(job)
  return job.priority .. ':' .. job.tenant
end

-- Whether the worker's subscription was seen to work, its activity, what it offers, and its description.
local function read_roster(worker)
  return string.match(redis.call('HGET', roster, worker) or '', '^(%S+) (%S+) (%S+) (.*)')
end

-- A worker's activity, or 'missing' if its lease has ended or it has seemed gone.
local function activity_of(worker)
  local _, activity = read_roster(worker)
  local is_leased = (tonumber(redis.call('ZSCORE', workers, worker)) or 0) >= now
  return is_leased and redis.call('HEXISTS', missing, worker) == 0 and activity or 'missing'
end

-- Compares two sets of requirements, in the form of routing.py. Returns where the first of `needs`
-- that `offers` lacks ends, or nil.
local function first_lacking(needs, offers)
  for last = REQUIREMENT_LENGTH + 1, #needs, REQUIREMENT_LENGTH + 1 do
    if not string.find(offers, string.sub(needs, last - REQUIREMENT_LENGTH, last), 1, true) then return last end
  end
end

-- `by_needs` is `waiting` again, sorted by text, so that jobs with the same needs stand together.
local function line_entry(job, score)
  return string.format('%s %015.0f%s%s', job.needs, score, job.ticket, job.id)
end

-- Members of `held` are an attempt id and a reply id, and attempt ids start with the worker's.
local function held_by(worker)
  return redis.call('ZRANGEBYLEX', held, '[' .. worker, '(' .. worker .. '~')
end

local function count_held(worker)
  return redis.call('ZLEXCOUNT', held, '[' .. worker, '(' .. worker .. '~')
end

local function holder_of(job)
  return string.sub(job.attempt, 1, WORKER_ID_LENGTH)
end

-- The state of an open job, and how many jobs are ahead of one that waits. Returns nil if Redis has lost
-- its place. Scripts of earlier releases move jobs too, so the state is read off where the job is.
local function state_of(job)
  if job.attempt ~= NOBODY then
    local is_held = redis.call('ZSCORE', held, job.attempt .. job.id) and redis.call('ZSCORE', workers, holder_of(job))
    return is_held and 'running' or nil
  end
  local member = job.ticket .. job.id
  local ahead = redis.call('ZSCORE', suspects, member) and 0 or redis.call('ZRANK', waiting, member)
  return ahead and 'waiting' or nil, ahead
end

-- The first half of `move`: takes a job out of whichever line or hands it is in.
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
    local _, _, offers = read_roster(worker)
    if not first_lacking(job.needs, offers or '') then
      redis.call('ZREM', idle, worker)
      if announce(WORKER_CHANNEL .. worker, '') > 0 then return end
    end
  end
  if not candidates or #candidates == CANDIDATES then announce(WORK_CHANNEL, '') end
end

-- The only way in which a job changes its state. `place` is the attempt that is to run it, or the
-- score at which it is to wait.
local function move(job, to, place)
  dequeue(job)
  if to == 'running' then
    job.attempt = place
    redis.call('ZADD', held, 0, place .. job.id)
  elseif to == 'waiting' then
    job.since = now
    if job.deaths >= SUSPECT_AFTER then
      redis.call('ZADD', suspects, job.deaths, job.ticket .. job.id)
    else
      redis.call('ZADD', waiting, place, job.ticket .. job.id)
      redis.call('ZADD', by_needs, 0, line_entry(job, place))
    end
    call_worker(job)
  elseif to == 'ended' then
    redis.call('HDEL', jobs, job.id)
    if redis.call('HINCRBY', tenants, job.tenant, -1) <= 0 then redis.call('HDEL', tenants, job.tenant) end
    return
  end
  save_job(job)
end

-- Forgets a worker, and hands over its jobs. If it died, that counts against each of them.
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
      move(job, 'waiting', FRONT)
    end
  end
  redis.call('ZREM', workers, worker)
  redis.call('HDEL', roster, worker)
  redis.call('HDEL', missing, worker)
end

-- Sets how long the queue's own keys last. See JOB_KEYS and WORKER_KEYS.
local function tidy()
  local busy = redis.call('EXISTS', jobs) == 1
  if not busy then redis.call('DEL', unpack(JOB_KEYS)) end -- in case of eviction
  local last_lease = not busy and tonumber(redis.call('ZRANGE', workers, -1, -1, 'WITHSCORES')[2])
  for _, key in ipairs(WORKER_KEYS) do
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

-- Takes a job off the queue. With a verdict, its worker is told to stop.
local function retire(id, verdict)
  redis.call('ZREM', deadlines, id)
  local job = load_job(id)
  if not job then return end
  if verdict and job.attempt ~= NOBODY then announce(WORKER_CHANNEL .. holder_of(job), job.attempt .. verdict) end
  move(job, 'ended')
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
  if redis.call('EXISTS', finished) == 0 then redis.call('PUBLISH', QUEUES_CHANNEL, finished) end
  local oldest = string.format('%.0f', now - math.max(retention, redis.call('PTTL', finished)))
  redis.call('HSET', reply, 'finished', redis.call('XADD', finished, 'MINID', oldest, '*', 'id', id))
  keep_for(finished, retention)
  redis.call('PEXPIRE', reply, retention)
  redis.call('PEXPIRE', log, retention)
end

-- Adds an entry to a log. Returns false if the log was tampered with, so that its ids no longer count its entries.
local function add_entry(log, number, author, kind, payload)
  return type(redis.pcall('XADD', log, number .. '-0', 'by', author, kind, payload)) == 'string'
end

local function last_attempt(log)
  local entry = redis.call('XREVRANGE', log, '+', '-', 'COUNT', 1)[1]
  return entry and string.match(entry[2][2], '^[^<]*') or ''
end

-- Ends a reply without its worker. Readers make the final event from the verdict and the log.
local function end_with_verdict(id, reply, log, verdict)
  local retention = tonumber(redis.call('HGET', state, 'retention')) or args.retention
  local author = microseconds .. '<' .. last_attempt(log)
  if add_entry(log, redis.call('XLEN', log) + 1, author, VERDICT, verdict) then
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
  announce(NEWS_CHANNEL, id)
end
