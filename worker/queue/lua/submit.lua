-- Queues a job. Returns 'queued' (now or before), 'conflict', 'no tools', 'tenant full' or 'full'.
local id, model, request, digest = ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local tenant_name, tenant, needs, priority = ARGV[5], ARGV[6], ARGV[7], ARGV[8]
local lifetime, max_waiting, max_open = tonumber(ARGV[9]), tonumber(ARGV[10]), tonumber(ARGV[11])
local reply, log = reply_keys(1)
local TURNS_PER_PRIORITY = 1e12

-- With no worker to ask, any tool may exist: the fleet may be about to scale up from zero.
local function can_be_run()
  if not first_lacking(needs, '') then return true end
  local asked = false
  for _, worker in ipairs(redis.call('ZRANGEBYSCORE', workers, now, '+inf')) do
    local _, activity, tools = read_roster(worker)
    if tools and not first_lacking(needs, tools) then return true end
    asked = asked or (tools and activity ~= 'draining')
  end
  return not asked
end

local known = redis.call('HGET', reply, 'digest')
if known then return known == digest and 'queued' or 'conflict' end
if not can_be_run() then return 'no tools' end
if max_open and (tonumber(redis.call('HGET', tenants, tenant)) or 0) >= max_open then return 'tenant full' end
if redis.call('ZCARD', waiting) >= max_waiting then return 'full' end

-- A full Redis refuses this first write, and with it the whole script.
redis.call('HSET', reply, 'request', request, 'digest', digest, 'model', model, 'tenant', tenant_name, 'submitted', now)
if lifetime > 0 then redis.call('HSET', reply, 'deadline', now + lifetime) end
-- An earlier reply with this idempotency key may have lost its hash, and left the rest.
retire(id, 'lost')
redis.call('DEL', log)
if lifetime > 0 then redis.call('ZADD', deadlines, now + lifetime, id) end

local job = {
  id = id, ticket = microseconds, priority = priority, tenant = tenant, needs = needs, attempt = NOBODY,
  since = now, deaths = 0, strikes = 0,
}
-- A tenant's job takes the turn after its last one, or after the turn being served if that is later.
local turn = redis.call('HMGET', turns, 'serving:' .. priority, 'last:' .. lane_of(job))
local score = math.max(priority * TURNS_PER_PRIORITY, tonumber(turn[1]) or 0, tonumber(turn[2]) or 0) + 1
redis.call('HSET', turns, 'last:' .. lane_of(job), score)
redis.call('HINCRBY', turns, 'count:' .. lane_of(job), 1)
redis.call('HINCRBY', tenants, tenant, 1)
enqueue(job, score)
save_job(job)
redis.call('HSET', state, 'model', model)
tidy()
call_worker(job)
return 'queued'
