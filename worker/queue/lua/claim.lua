-- Moves the next job that a worker can run into its hands.
-- Returns the fields of store.py's `Claim`, or nothing.
local worker = args.worker
local SCORE_LENGTH = 15

-- The job that a member of `waiting` or `suspects` stands for, unless its record was evicted.
local function job_in(line, member)
  local job = load_job(string.sub(member, TICKET_LENGTH + 1))
  if job and job.attempt == NOBODY and job.ticket .. job.id == member then return job end
  redis.call('ZREM', line, member)
end

local function next_suspect()
  for _, member in ipairs(redis.call('ZRANGEBYSCORE', suspects, '-inf', args.max_deaths)) do
    local job = job_in(suspects, member)
    if job and not first_lacking(job.needs, args.offers) then return job, FRONT end
  end
end

-- Looks at the head of each line, and leaps over all lines that share a requirement which is lacking.
local function best_of_lines()
  local best, best_entry
  local entry = redis.call('ZRANGEBYLEX', by_needs, '-', '+', 'LIMIT', 0, 1)[1]
  while entry do
    local needs, place = string.match(entry, '^(%S+) (.*)')
    local lacking = first_lacking(needs, args.offers)
    if not lacking and (not best or place < best) then best, best_entry = place, entry end
    local passed = lacking and string.sub(needs, 1, lacking) or needs .. ' '
    entry = redis.call('ZRANGEBYLEX', by_needs, '(' .. passed .. '~', '+', 'LIMIT', 0, 1)[1]
  end
  return best, best_entry
end

local function next_waiting()
  local first = redis.call('ZRANGE', waiting, 0, 0, 'WITHSCORES')
  if not first[1] then return nil end
  local job = job_in(waiting, first[1])
  if not job then return next_waiting() end
  if not first_lacking(job.needs, args.offers) then return job, tonumber(first[2]) end

  local place, entry = best_of_lines()
  if not place then return nil end
  redis.call('ZREM', by_needs, entry)
  job = job_in(waiting, string.sub(place, SCORE_LENGTH + 1))
  if not job then return next_waiting() end
  return job, tonumber(string.sub(place, 1, SCORE_LENGTH))
end

local job, score = next_suspect()
if not job then job, score = next_waiting() end
if not job then
  if redis.call('ZSCORE', workers, worker) then
    redis.call('ZADD', idle, count_held(worker), worker)
    tidy()
  end
  return {}
end
redis.call('ZREM', idle, worker)
if score > (tonumber(redis.call('HGET', turns, 'serving:' .. job.priority)) or FRONT) then
  redis.call('HSET', turns, 'serving:' .. job.priority, score)
end
move(job, 'running', args.attempt)
-- A claim can arrive after its worker was dismissed. Without a lease, nobody would free the job.
redis.call('ZADD', workers, now + args.lease, worker)
local deadline = redis.call('ZSCORE', deadlines, job.id)
return {job.id, job.attempt, job.needs, job.deaths, job.strikes, math.max(now - job.since, 0), deadline and deadline - now}
