-- Queues the job whose request is ARGV[2]. Returns a list that starts with 'queued' (now or before),
-- 'conflict', 'tenant full', 'full' or 'unmet'. After 'unmet' comes what each live worker offers.
local id, priority, tenant = args.id, args.priority, args.tenant
local reply, log = reply_keys(1)
local TURNS_PER_PRIORITY = 1e12

-- With no worker to ask, any requirement may be met: the fleet may be about to scale up from zero.
local function unmet()
  if not first_lacking(args.needs, '') then return nil end
  local answer, asked = {'unmet'}, false
  for _, worker in ipairs(redis.call('ZRANGEBYSCORE', workers, now, '+inf')) do
    local _, activity, offers = read_roster(worker)
    if offers and not first_lacking(args.needs, offers) then return nil end
    answer[#answer + 1] = offers
    asked = asked or (offers and activity ~= 'draining')
  end
  return asked and answer
end

-- Every release stores and compares `digest`. Unlike it, `identity` ignores the order of JSON keys.
local digest, identity = unpack(redis.call('HMGET', reply, 'digest', 'identity'))
if digest then return {(digest == args.digest or identity == args.identity) and 'queued' or 'conflict'} end
local refusal = unmet()
if refusal then return refusal end
if (tonumber(redis.call('HGET', tenants, tenant)) or 0) >= (args.max_open or math.huge) then return {'tenant full'} end
if redis.call('ZCARD', waiting) >= args.max_waiting then return {'full'} end

-- A full Redis refuses this first write, and with it the whole script.
redis.call('HSET', reply, 'request', ARGV[2], 'digest', args.digest, 'model', args.model, 'tenant', args.tenant_name, 'submitted', now)
-- An earlier reply with this idempotency key may have lost its hash, and left the rest.
retire(id, 'lost')
redis.call('DEL', log)
if args.identity then redis.call('HSET', reply, 'identity', args.identity, 'birth', microseconds) end
if args.lifetime then
  redis.call('HSET', reply, 'deadline', now + args.lifetime)
  redis.call('ZADD', deadlines, now + args.lifetime, id)
end

local job = {
  id = id, ticket = microseconds, priority = priority, tenant = tenant, needs = args.needs, attempt = NOBODY,
  deaths = 0, strikes = 0,
}
-- A tenant's job takes the turn after its last one, or after the turn being served if that is later.
local turn = redis.call('HMGET', turns, 'serving:' .. priority, 'last:' .. lane_of(job))
local score = math.max(priority * TURNS_PER_PRIORITY, tonumber(turn[1]) or 0, tonumber(turn[2]) or 0) + 1
redis.call('HSET', turns, 'last:' .. lane_of(job), score)
redis.call('HINCRBY', turns, 'count:' .. lane_of(job), 1)
redis.call('HINCRBY', tenants, tenant, 1)
move(job, 'waiting', score)
redis.call('HSET', state, 'model', args.model)
tidy()
return {'queued'}
