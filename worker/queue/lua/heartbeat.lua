-- Renews a worker's lease, and frees the jobs of workers that are gone.
-- Returns whether jobs wait, whether a peer can take jobs (asked only by a paused worker), and
-- what this worker holds. ARGV ends with jobs that it lost while it could not reach Redis.
local worker, lease, retention, server = ARGV[1], tonumber(ARGV[2]), ARGV[3], ARGV[4]
local model, activity, tools, description = ARGV[5], ARGV[6], ARGV[7], ARGV[8]
local WATCH_INTERVAL, CONFIRM_AFTER = 100, 300

local function subscribed(id)
  return redis.call('PUBSUB', 'SHARDNUMSUB', prefix .. 'worker:' .. id)[2] > 0
end

local function pardon(id)
  local job = load_job(id)
  if not job or job.deaths == 0 then return end
  job.deaths, job.strikes = job.deaths - 1, math.max(job.strikes - 1, 0)
  if job.attempt == NOBODY then hand_over(job) else save_job(job) end
end

-- A killed process loses its subscription at once; a frozen or cut-off one only its lease. Either
-- must last a while, because a stall of Redis itself makes live workers look the same.
local function watch()
  local leases = redis.call('ZRANGE', workers, 0, -1, 'WITHSCORES')
  for i = 1, #leases, 2 do
    local other = leases[i]
    if tonumber(leases[i + 1]) < now or (read_roster(other) == 'subscribed' and not subscribed(other)) then
      redis.call('HSETNX', missing, other, now)
      if now - redis.call('HGET', missing, other) >= CONFIRM_AFTER then dismiss(other, true) end
    else
      redis.call('HDEL', missing, other)
    end
  end
end

local function peer_is_ready()
  for _, other in ipairs(redis.call('ZRANGEBYSCORE', workers, now, '+inf')) do
    local _, doing = read_roster(other)
    if doing == 'ready' and redis.call('HEXISTS', missing, other) == 0 then return true end
  end
  return false
end

local presence = subscribed(worker) and 'subscribed' or 'unsubscribed'
redis.call('ZADD', workers, now + lease, worker)
redis.call('HSET', roster, worker, table.concat({presence, activity, tools, description}, ' '))
redis.call('HDEL', missing, worker)
if activity ~= 'ready' then redis.call('ZREM', idle, worker) end
for i = 9, #ARGV do pardon(ARGV[i]) end

local known = redis.call('HMGET', state, 'server', 'next_watch')
redis.call('HSET', state, 'server', server, 'retention', retention, 'model', model)
if known[1] and known[1] ~= server then
  -- Redis restarted or failed over: everyone gets a lease's time to find it again.
  redis.call('HSET', state, 'next_watch', now + lease)
  redis.call('DEL', missing)
elseif now >= (tonumber(known[2]) or 0) then
  redis.call('HSET', state, 'next_watch', now + WATCH_INTERVAL)
  watch()
end
tidy()

local peer = activity == 'paused' and peer_is_ready()
return {redis.call('EXISTS', waiting, suspects), peer and 1 or 0, held_by(worker)}
