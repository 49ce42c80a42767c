-- Renews a worker's lease, and frees the jobs of workers that are gone.
-- Returns the fields of a `Heartbeat`.
local worker, lease, activity = args.worker, args.lease, args.activity
local CONFIRM_AFTER = 300
-- A watch costs as much as there are workers. Where they are few, nearly every heartbeat can afford one.
local WATCH_INTERVAL_PER_WORKER, MAX_WATCH_INTERVAL = 2, 100

local function subscribed(id)
  return redis.call('PUBSUB', 'SHARDNUMSUB', prefix .. WORKER_CHANNEL .. id)[2] > 0
end

-- Takes back the death that this worker was wrongly taken for, if that was counted and still is.
local function take_back_death(id, deaths_when_claimed)
  for _, job in ipairs(copies_of(id)) do
    if job.deaths > deaths_when_claimed then set_blame(job, job.deaths - 1, math.max(job.strikes - 1, 0)) end
  end
end

-- A killed process loses its subscription at once; a frozen or cut-off one only its lease. Either
-- must last a while, because a stall of Redis itself makes live workers look the same.
local function watch()
  local leases, unready = redis.call('ZRANGE', workers, 0, -1, 'WITHSCORES'), 0
  for i = 1, #leases, 2 do
    local other = leases[i]
    local presence, doing = read_roster(other)
    if tonumber(leases[i + 1]) < now or (presence == 'subscribed' and not subscribed(other)) then
      redis.call('HSETNX', missing, other, now)
      if now - redis.call('HGET', missing, other) >= CONFIRM_AFTER then dismiss(other, true) end
    else
      redis.call('HDEL', missing, other)
      if doing ~= 'ready' then unready = unready + 1 end
    end
  end
  redis.call('HSET', state, 'unready', unready) -- so that a claim need not look at every worker
end

local function peer_is_ready()
  for _, other in ipairs(redis.call('ZRANGEBYSCORE', workers, now, '+inf')) do
    if activity_of(other) == 'ready' then return true end
  end
  return false
end

local function free_slots()
  return string.match(args.about, '"slots": (%d+)') - count_held(worker)
end

-- A worker that serves several partitions gets busier, or less so, without a claim in this one.
local function refresh_idle_score()
  local score = redis.call('ZSCORE', idle, worker)
  if free_slots() <= 0 then
    redis.call('ZREM', idle, worker)
  elseif score then
    redis.call('ZADD', idle, count_held(worker) + args.elsewhere + score % 1, worker)
  end
end

-- The replies of a worker that seems gone, if this is the only one with free slots. Where several have
-- some, each gets only a share, and nobody can tell which.
local function replies_to_expect()
  local MAX_REPLIES, ids = 256, {}
  local other = activity == 'ready' and redis.call('HKEYS', missing)[1]
  if not other or free_slots() <= 0 or room_for('', worker) > 0 then return ids end
  for index, member in ipairs(held_by(other)) do
    if index <= MAX_REPLIES then ids[index] = string.sub(member, ATTEMPT_ID_LENGTH + 1) end
  end
  return ids
end

local presence = subscribed(worker) and 'subscribed' or 'unsubscribed'
redis.call('ZADD', workers, now + lease, worker)
redis.call('HSET', roster, worker, table.concat({presence, activity, args.offers, args.about}, ' '))
redis.call('HDEL', missing, worker)
if activity ~= 'ready' then redis.call('ZREM', idle, worker) end
if args.elsewhere then refresh_idle_score() end
for id, deaths in pairs(args.false_deaths) do take_back_death(id, deaths) end

local known = redis.call('HMGET', state, 'server', 'next_watch')
redis.call('HSET', state, 'server', args.server, 'retention', args.retention, 'model', args.model)
if known[1] and known[1] ~= args.server then
  -- Redis restarted or failed over: everyone gets a lease's time to find it again.
  redis.call('HSET', state, 'next_watch', now + lease)
  redis.call('DEL', missing)
elseif now >= (tonumber(known[2]) or 0) then
  local interval = math.min(WATCH_INTERVAL_PER_WORKER * redis.call('ZCARD', workers), MAX_WATCH_INTERVAL)
  redis.call('HSET', state, 'next_watch', now + interval)
  watch()
  review_charges()
  forget_old_homes()
end
tidy()

local peer = activity ~= 'ready' and peer_is_ready()
return {redis.call('EXISTS', waiting, suspects), count_handed_over(), peer and 1 or 0, held_by(worker), replies_to_expect()}
