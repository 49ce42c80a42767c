-- What every script shares. scripts.py puts the names of layout.py before this file, and then
-- charges.lua and jobs.lua.
-- KEYS are the queue's, then a hash and a log for each reply. ARGV[1] is the arguments by name, as
-- JSON. Requests and events follow it, and are never parsed: cjson would round seeds and turn [] into {}.
local args = cjson.decode(ARGV[1])
local by_needs = lines -- the stored name stays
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

-- It is in the queue's slot, but not among KEYS, because a script finds a turn's parents by itself.
local function turn_key(id)
  return prefix .. TURN_KEY .. id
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

-- Members of `held` are an attempt id and a reply id, and attempt ids start with the worker's.
local function held_by(worker)
  return redis.call('ZRANGEBYLEX', held, '[' .. worker, '(' .. worker .. '~')
end

local function count_held(worker)
  return redis.call('ZLEXCOUNT', held, '[' .. worker, '(' .. worker .. '~')
end

-- How many free slots the other ready workers that can run such a job have, and how many have any.
local function room_for(needs, except)
  local slots, takers = 0, 0
  for _, worker in ipairs(redis.call('ZRANGEBYSCORE', workers, now, '+inf')) do
    local _, _, offers, about = read_roster(worker)
    local can_take = worker ~= except and activity_of(worker) == 'ready' and not first_lacking(needs, offers)
    if can_take and not string.find(about, '"takes_jobs": false', 1, true) then
      local free = string.match(about, '"slots": (%d+)') - count_held(worker)
      if free > 0 then slots, takers = slots + free, takers + 1 end
    end
  end
  return slots, takers
end

-- How many jobs were handed over, and so go before all others.
local function count_handed_over()
  return redis.call('ZCOUNT', waiting, FRONT, FRONT) + redis.call('ZCARD', suspects)
end

-- How long replies are kept: as the workers say, and without any as the caller does.
local function queue_retention()
  return tonumber(redis.call('HGET', state, 'retention')) or args.retention
end

local function keep_for(key, retention)
  if redis.call('PTTL', key) < retention then redis.call('PEXPIRE', key, retention) end
end
