-- Stores ARGV[2] as the turn `args.id`, after `args.parent` if that is given, and makes all earlier turns
-- last as long. Without ARGV[2], it only renews a turn that exists.
-- Returns a list that starts with 'added', 'missing' (the parent) or 'memory'.
local TURN_OVERHEAD_BYTES = 500
local key = turn_key(args.id)
-- A reply's retention starts only when it ends, so its turn also gets time for it to wait and to run.
local lifetime = math.max(args.keep_for or 0, queue_retention()) + (args.deadline or queue_retention())

local function keep_thread()
  local id = args.id
  while id and redis.call('PTTL', turn_key(id)) < lifetime do
    redis.call('PEXPIRE', turn_key(id), lifetime)
    redis.call('ZADD', reviews, now + lifetime, TURN_KEY .. id)
    id = redis.call('HGET', turn_key(id), 'parent')
  end
end

local exists = redis.call('EXISTS', key) == 1
if exists and not ARGV[2] then
  keep_thread()
  review_in(TURN_KEY .. args.id, redis.call('PTTL', key))
end
if exists or not ARGV[2] then return {'added'} end
if args.parent and redis.call('EXISTS', turn_key(args.parent)) == 0 then return {'missing'} end
local size = allocated(#ARGV[2]) + TURN_OVERHEAD_BYTES
local limit = exceeded_limit(args.tenant, size)
review_charges()
if limit then return {'memory', limit} end

redis.call('HSET', key, 'content', ARGV[2], 'holders', 1, 'held:' .. args.id, 1)
if args.parent then
  redis.call('HSET', key, 'parent', args.parent)
  redis.call('HSET', turn_key(args.parent), 'held:' .. args.id, 1)
  redis.call('HINCRBY', turn_key(args.parent), 'holders', 1)
end
keep_thread()
add_charge(TURN_KEY .. args.id, args.tenant, size, lifetime)
return {'added'}
