-- Queues a job. Returns 'queued' (now or before), 'conflict' or 'full'.
local id, model, request, digest, tenant = ARGV[1], ARGV[2], ARGV[3], ARGV[4], ARGV[5]
local band, lifetime, most_waiting = ARGV[6], tonumber(ARGV[7]), tonumber(ARGV[8])
local reply, log = reply_keys(1)
local TURNS_PER_BAND = 1e12

local known = redis.call('HGET', reply, 'digest')
if known then return known == digest and 'queued' or 'conflict' end
if redis.call('ZCARD', waiting) >= most_waiting then return 'full' end

-- A full Redis refuses this first write, and with it the whole script.
redis.call('HSET', reply, 'request', request, 'digest', digest, 'model', model)
if lifetime > 0 then redis.call('HSET', reply, 'deadline', now + lifetime) end
-- An earlier reply with this idempotency key may have lost its hash, and left the rest.
retire(id, 'lost')
redis.call('DEL', log)

-- A tenant's job takes the turn after its last one, or after the turn being served if that is later.
local lane = band .. ':' .. tenant
local turn = redis.call('HMGET', turns, 'serving:' .. band, 'last:' .. lane)
local score = math.max(band * TURNS_PER_BAND, tonumber(turn[1]) or 0, tonumber(turn[2]) or 0) + 1
redis.call('HSET', turns, 'last:' .. lane, score)
redis.call('HINCRBY', turns, 'count:' .. lane, 1)
redis.call('ZADD', waiting, score, microseconds .. id)
save_job({id = id, ticket = microseconds, lane = lane, deaths = 0, strikes = 0, attempt = NOBODY})
redis.call('HSET', state, 'model', model)
tidy()
announce('work', '')
return 'queued'
