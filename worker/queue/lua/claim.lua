-- Gives a worker the next jobs that it can run: up to `args.free`, and `args.spare` more of
-- those that were handed over. Returns for each the fields of a `Claim`.
local worker = args.worker
local MAX_BATCH_BYTES, UNKNOWN_INPUT_BYTES = 8 * 2 ^ 20, 2 ^ 17
local SCORE_LENGTH = 15

if end_late_jobs() then return {} end -- the worker's next heartbeat brings it back

-- The job that a member of `waiting` or `suspects` stands for, unless its record was evicted.
local function job_in(key, member)
  local job = load_job(string.sub(member, TICKET_LENGTH + 1))
  if job and job.attempt == NOBODY and job.ticket .. job.id == member then return job end
  redis.call('ZREM', key, member)
end

-- The copies of a suspect run on one worker at a time, so that they kill no more than one job would.
local function runs_elsewhere(id)
  for _, copy in ipairs(copies_of(id)) do
    if copy.attempt ~= NOBODY and holder_of(copy) ~= worker then return true end
  end
  return false
end

local function next_suspect()
  local passed = {}
  for _, member in ipairs(redis.call('ZRANGEBYSCORE', suspects, '-inf', args.max_deaths)) do
    local job = job_in(suspects, member)
    if job and not passed[stem_of(job.id)] and not first_lacking(job.needs, args.offers) then
      if not runs_elsewhere(job.id) then return job, FRONT end
      passed[stem_of(job.id)] = true
    end
  end
end

-- Looks at the first job of each group in `by_needs`, and skips all groups that share a lacking requirement.
local function best_by_needs()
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

  local place, entry = best_by_needs()
  if not place then return nil end
  job = job_in(waiting, string.sub(place, SCORE_LENGTH + 1))
  if job and not first_lacking(job.needs, args.offers) then return job, tonumber(string.sub(place, 1, SCORE_LENGTH)) end
  redis.call('ZREM', by_needs, entry)
  return next_waiting()
end

local claims, bytes, last = {}, 0, nil
local peers_room, share

-- Affinity. A worker passes over a job that is better run elsewhere, for `args.home_wait` at most.
local MAX_PASSED = 128
local passed_count, passed_rank = 0, nil
local blocked = {} -- the jobs that were passed over although their homes have no slot for them
local room_at = {} -- by worker: its free slots, less the jobs that were passed over for it
local has_no_peer = {} -- by requirements, to look at all the workers only once

-- Whether another worker takes jobs, and meets this one's requirements.
local function can_run(other, job)
  local _, _, offers, about = read_roster(other)
  if activity_of(other) ~= 'ready' or first_lacking(job.needs, offers) then return false end
  room_at[other] = room_at[other] or string.match(about, '"slots": (%d+)') - count_held(other)
  return not string.find(about, '"takes_jobs": false', 1, true)
end

-- Leaves a job to a worker that has a slot for it and holds at least two jobs fewer, if there is one.
local function leave_to_peer(job)
  if has_no_peer[job.needs] then return false end
  local load = count_held(worker)
  for _, other in ipairs(redis.call('ZRANGEBYSCORE', workers, now, '+inf')) do
    if count_held(other) + 2 <= load and can_run(other, job) and room_at[other] > 0 then
      room_at[other] = room_at[other] - 1
      redis.call('ZREM', idle, worker)
      call_worker(job)
      return true
    end
  end
  has_no_peer[job.needs] = true
  return false
end

-- Whether to leave a job to its home, or else to a less busy worker. A turn that makes a new home brings
-- all the later ones there, so it should not go to whoever happens to ask first.
local function passes_over(job, score)
  if score == FRONT or (last and stem_of(last.id) == stem_of(job.id)) then return false end
  local reply = reply_key(job.id)
  local conversation, home, since = unpack(redis.call('HMGET', reply, 'conversation', 'home', 'passed_over'))
  if not conversation or now - (since or now) >= args.home_wait then return false end
  home = home and not is_overloaded(worker_in(home)) and worker_in(home)
  job.is_at_home = home == worker
  if job.is_at_home then return false end
  if home and can_run(home, job) then
    room_at[home] = room_at[home] - 1
    if room_at[home] < 0 then blocked[#blocked + 1] = {job = job, score = score} end
  elseif not (is_busier(worker, 1, 2) and leave_to_peer(job)) then
    return false
  end
  if not since then redis.call('HSET', reply, 'passed_over', now) end
  return true
end

-- The first job behind those that were passed over which this worker can run and does not pass over too.
local function next_behind_passed()
  while passed_count < MAX_PASSED do
    local entry = redis.call('ZRANGE', waiting, passed_rank + 1, passed_rank + 1, 'WITHSCORES')
    if not entry[1] then return nil end
    local job, score = job_in(waiting, entry[1]), tonumber(entry[2])
    if job then
      if not first_lacking(job.needs, args.offers) and not passes_over(job, score) then return job, score end
      passed_count, passed_rank = passed_count + 1, passed_rank + 1
    end
  end
end

-- As `next_waiting`, but with affinity. A job that has to wait for a slot at its home is overtaken only by
-- jobs of its own tenant and priority. Rather than by any other, it is taken here.
local function next_in_line()
  if not passed_rank then
    local job, score = next_waiting()
    if not (job and passes_over(job, score)) then return job, score end
    passed_count, passed_rank = 1, redis.call('ZRANK', waiting, job.ticket .. job.id)
  end
  local job, score = next_behind_passed()
  local is_out_of_sight = passed_count >= MAX_PASSED
  for _, each in ipairs(blocked) do
    if is_out_of_sight or (job and lane_of(each.job) ~= lane_of(job)) then
      local first = table.remove(blocked, 1)
      passed_count, passed_rank = passed_count - 1, passed_rank - 1
      return first.job, first.score
    end
  end
  return job, score
end

-- Whether to take this job too. Other workers with free slots get their share of a backlog, and come
-- before this worker's spare slots. Copies stay together while they fit, as they share a prompt.
local function wants(job, score)
  if #claims == 0 and args.free > 0 then return true end
  if (last and job.deaths >= SUSPECT_AFTER) or bytes > MAX_BATCH_BYTES then return false end
  if not share then
    local takers
    peers_room, takers = room_for(job.needs, worker)
    share = (#claims + redis.call('ZCARD', waiting)) / (takers + 1)
  end
  if #claims >= args.free then return score == FRONT and count_handed_over() > peers_room end
  return #claims < share or job.is_at_home or stem_of(job.id) == stem_of(last.id)
end

local function take(job, score)
  if score > (tonumber(redis.call('HGET', turns, 'serving:' .. job.priority)) or FRONT) then
    redis.call('HSET', turns, 'serving:' .. job.priority, score)
  end
  move(job, 'running', worker .. string.format('%010x', args.first_attempt + #claims))
  local deadline = redis.call('ZSCORE', deadlines, job.id)
  local waited = math.max(now - job.since, 0)
  local conversation, home = unpack(redis.call('HMGET', reply_key(job.id), 'conversation', 'home'))
  if conversation and score == FRONT then home = find_home({conversation}) end -- for its server
  if conversation then set_home(conversation, worker, score == FRONT) end
  claims[#claims + 1] = {
    job.id, job.attempt, job.needs, job.deaths, job.strikes, waited, deadline and deadline - now,
    conversation or '', home or '',
  }
end

-- The bytes that the worker has to fetch for a job. Copies share most of them.
local function input_bytes(job)
  local _, own = read_charge(job.id)
  local _, shared = read_charge(stem_of(job.id))
  local is_fetched = last and stem_of(last.id) == stem_of(job.id)
  return (own or UNKNOWN_INPUT_BYTES) + (not is_fetched and shared or 0)
end

local limit, ran_out = args.free + args.spare, false
while #claims < limit do
  local job, score = next_suspect()
  if not job then job, score = next_in_line() end
  ran_out = not job
  if ran_out or not wants(job, score) then break end
  take(job, score)
  if limit > 1 then bytes = bytes + input_bytes(job) end
  last = job
  if job.deaths >= SUSPECT_AFTER then break end -- what else the worker may take depends on this one
end

-- The usual case on a fleet with room. Listing the worker now spares it a second claim, which would be empty.
local is_caught_up = ran_out and #claims == 1 and args.free > 1 and last.deaths == 0
if is_caught_up then table.insert(claims[1], 1) end

if last then
  redis.call('ZREM', idle, worker)
  -- A claim can arrive after its worker was dismissed. Without a lease, nobody would free the jobs.
  redis.call('ZADD', workers, now + args.lease, worker)
  -- One worker is called for all the copies of a request, and calls the next.
  if not ran_out and redis.call('HEXISTS', copies, stem_of(last.id)) == 1 then call_worker(last) end
end
if (is_caught_up or not last) and args.free > 0 and redis.call('ZSCORE', workers, worker) then
  redis.call('ZADD', idle, idle_score(worker), worker)
  tidy()
end
return claims
