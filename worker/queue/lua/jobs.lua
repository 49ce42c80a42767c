-- The life of a job: its states, its copies, the blame for workers' deaths, and its end.

-- `by_needs` is `waiting` again, sorted by text, so that jobs with the same needs stand together.
local function by_needs_member(job, score)
  return string.format('%s %015.0f%s%s', job.needs, score, job.ticket, job.id)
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

local function is_open(id)
  return redis.call('HEXISTS', jobs, id) == 1 or redis.call('HEXISTS', paused, id) == 1
end

local function count_for_tenant(counts, tenant, change)
  if redis.call('HINCRBY', counts, tenant, change) <= 0 then redis.call('HDEL', counts, tenant) end
end

local function stem_of(id)
  return string.sub(id, 1, STEM_LENGTH)
end

-- Large metadata that copies share, with a field for each copy that has not been deleted. The key is in
-- the queue's slot. It is not among KEYS, because a script can end jobs that its caller never named.
local function owner_key(id)
  return prefix .. OWNER_KEY .. stem_of(id)
end

-- The open jobs that are copies of the same request as this one, itself included.
local function copies_of(id)
  local found = {}
  for copy in string.gmatch(redis.call('HGET', copies, stem_of(id)) or id, '%S+') do
    found[#found + 1] = load_job(copy)
  end
  return found
end

-- Drops the input that copies share, once the last of them has ended, and starts their metadata's retention.
local function release_input(id)
  local stem = stem_of(id)
  local ids = redis.call('HGET', copies, stem)
  if not ids then return end
  for copy in string.gmatch(ids, '%S+') do
    if is_open(copy) then return end
  end
  redis.call('HDEL', copies, stem)
  redis.call('HDEL', inputs, stem)
  local owner = redis.call('HGET', owner_key(stem), 'owner')
  if not owner then return drop_charge(stem) end
  keep_for(owner_key(stem), queue_retention())
  change_charge(stem, #owner)
  review_in(stem, queue_retention())
end

-- Drops some charges for what has expired. It also finds what scripts of earlier releases have ended.
local function review_charges()
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', reviews, '-inf', now, 'LIMIT', 0, 256)) do
    release_input(id)
    local is_in_use = is_open(id) or redis.call('HEXISTS', copies, id) == 1
    if is_in_use then review_in(id, queue_retention()) else drop_charge(id) end
  end
end

-- The first half of `move`: takes a job out of whichever set holds it.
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
  redis.call('ZREM', by_needs, by_needs_member(job, score))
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

-- The only way in which a job changes its state. `place` is the attempt that is to run it, the
-- score at which it is to wait, or the time at which its pause is to be looked at.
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
      redis.call('ZADD', by_needs, 0, by_needs_member(job, place))
    end
  elseif to == 'paused' then
    save_job(job)
    redis.call('HSET', paused, job.id, redis.call('HGET', jobs, job.id))
    redis.call('HDEL', jobs, job.id)
    count_for_tenant(tenants, job.tenant, -1)
    count_for_tenant(paused_tenants, job.tenant, 1)
    -- A worker of the first release would take a job in `deadlines` that is not in `jobs` for lost.
    redis.call('ZREM', deadlines, job.id)
    redis.call('ZADD', wakeups, place, job.id)
    return
  elseif to == 'ended' then
    redis.call('HDEL', jobs, job.id)
    count_for_tenant(tenants, job.tenant, -1)
    release_input(job.id)
    return
  end
  save_job(job)
end

-- Puts a paused job's record back among the others, and returns the job, which the caller then has to move.
local function unpause(id)
  redis.call('ZREM', wakeups, id)
  local record = redis.call('HGET', paused, id)
  if not record then return nil end
  redis.call('HDEL', paused, id)
  -- The first release can end a paused reply without removing its record, and then use its id again.
  local is_stale = redis.call('HSETNX', jobs, id, record) == 0
  local job = load_job(id)
  count_for_tenant(paused_tenants, job.tenant, -1)
  if is_stale then return nil end
  count_for_tenant(tenants, job.tenant, 1)
  return job
end

local function hand_over(job)
  move(job, 'waiting', FRONT)
  call_worker(job)
end

local function set_blame(job, deaths, strikes)
  local concerns_suspects = math.max(job.deaths, deaths) >= SUSPECT_AFTER
  job.deaths, job.strikes = deaths, strikes
  if concerns_suspects and state_of(job) == 'waiting' then hand_over(job) else save_job(job) end
end

-- The waiting copies of a request all get the worst count among them. It is not their sum, or copies
-- that were spread over the workers of one host would be given up when that host fails.
local function share_blame(id)
  local group, deaths, strikes = copies_of(id), 0, 0
  for _, job in ipairs(group) do deaths, strikes = math.max(deaths, job.deaths), math.max(strikes, job.strikes) end
  for _, job in ipairs(group) do
    if job.attempt == NOBODY and (job.deaths < deaths or job.strikes < strikes) then set_blame(job, deaths, strikes) end
  end
end

-- Forgets a worker, and hands over its jobs. If it died, that counts against each of them.
local function dismiss(worker, died)
  redis.call('ZREM', idle, worker)
  local orphans, requests, request_count = {}, {}, 0
  for _, member in ipairs(held_by(worker)) do
    redis.call('ZREM', held, member)
    local id = string.sub(member, ATTEMPT_ID_LENGTH + 1)
    orphans[#orphans + 1] = load_job(id)
    if not requests[stem_of(id)] then request_count = request_count + 1 end
    requests[stem_of(id)] = id
  end
  local _, _, _, about = read_roster(worker)
  local ran_alone = request_count == 1 and not string.find(about or '', '"elsewhere":', 1, true) -- in other partitions
  for _, job in ipairs(orphans) do
    if died then job.deaths = job.deaths + 1 end
    if died and ran_alone then job.strikes = job.strikes + 1 end
    hand_over(job)
  end
  if died then
    for _, id in pairs(requests) do share_blame(id) end
  end
  redis.call('ZREM', workers, worker)
  redis.call('HDEL', roster, worker)
  redis.call('HDEL', missing, worker)
end

-- Sets how long the queue's own keys last. See JOB_KEYS and WORKER_KEYS.
local function tidy()
  local busy = redis.call('EXISTS', jobs, paused) > 0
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

-- Takes a job off the queue. With a verdict, its worker is told to stop.
local function retire(id, verdict)
  redis.call('ZREM', deadlines, id)
  redis.call('ZREM', start_by, id)
  local job = unpause(id) or load_job(id)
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
  drop_charge(id)
  drop_charge(KEPT .. id)
  redis.call('DEL', reply, log)
  if redis.call('HDEL', owner_key(id), id) == 1 and redis.call('HLEN', owner_key(id)) == 1 then
    redis.call('DEL', owner_key(id))
    drop_charge(stem_of(id))
  end
end

-- Adds a reply to the `finished` feed, and returns the id of its entry there.
local function list_as_finished(id, retention)
  -- Only a notice: if Redis refuses it, the reply must still be listed.
  if redis.call('EXISTS', finished) == 0 then redis.pcall('PUBLISH', QUEUES_CHANNEL, finished) end
  local oldest = string.format('%.0f', now - math.max(retention, redis.call('PTTL', finished)))
  local entry = redis.call('XADD', finished, 'MINID', oldest, '*', 'id', id)
  keep_for(finished, retention)
  return entry
end

-- Starts the retention of a reply whose log has its last entry, and lists it as finished. Of a request
-- that was refused, or bound to its caller's connection, only what says whose it was is kept.
local function archive(id, reply, log, retention, is_refused)
  local MAX_SPARE_OWNER_BYTES = 4096 -- a small owner stays, so that listing replies need not read their inputs
  redis.call('HDEL', reply, 'secrets')
  local owner, bound, unlisted = unpack(redis.call('HMGET', reply, 'owner', 'bound', 'unlisted'))
  if owner and (bound or is_refused) then
    redis.call('HSET', reply, 'request', owner)
    redis.call('HDEL', reply, 'owner')
    change_charge(id, #owner + REPLY_OVERHEAD_BYTES)
  elseif owner and #owner > MAX_SPARE_OWNER_BYTES then
    redis.call('HDEL', reply, 'owner')
    local _, input = read_charge(id)
    change_charge(id, input and input - #owner)
  end
  if redis.call('HEXISTS', copies, stem_of(id)) == 0 then keep_for(owner_key(id), retention) end
  -- A count of tokens is no reply for the feed's readers to save. No entry has the id 0-0.
  redis.call('HSET', reply, 'finished', unlisted and '0-0' or list_as_finished(id, retention))
  local tenant, kept = read_charge(id), math.max(retention, tonumber(redis.call('HGET', reply, 'keep_for')) or 0)
  local attached = redis.call('HSTRLEN', reply, 'attachment')
  if tenant and attached > 0 then add_charge(KEPT .. id, tenant, allocated(attached) + REPLY_OVERHEAD_BYTES, kept) end
  if tenant then review_in(id, kept) end
  redis.call('PEXPIRE', reply, kept)
  redis.call('PEXPIRE', log, kept)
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
  local retention = queue_retention()
  local author = microseconds .. '<' .. last_attempt(log)
  if add_entry(log, redis.call('XLEN', log) + 1, author, VERDICT, verdict) then
    if redis.call('XLEN', log) == 1 then change_charge(id, nil, LOG_OVERHEAD_BYTES) end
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

-- Ends a job that is past its `max_wait`, unless a worker holds it or has written to its log.
local function end_if_late(id)
  if (tonumber(redis.call('ZSCORE', start_by, id)) or math.huge) > now then return end
  redis.call('ZREM', start_by, id)
  local job, reply, log = load_job(id), prefix .. REPLY_KEY .. id, prefix .. LOG_KEY .. id
  if job and job.attempt == NOBODY and redis.call('XLEN', log) == 0 then end_with_verdict(id, reply, log, 'late') end
end

-- Ends some of the jobs that are late. Returns true if there may be more.
local function end_late_jobs()
  local BATCH = 256
  local ids = redis.call('ZRANGEBYSCORE', start_by, '-inf', now, 'LIMIT', 0, BATCH)
  for _, id in ipairs(ids) do end_if_late(id) end
  return #ids == BATCH
end
