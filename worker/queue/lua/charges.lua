-- The bytes that each tenant has in Redis. `charges` holds "tenant input log" for each reply, shared input,
-- attachment and turn, a sum for each tenant, and one for the queue. `reviews` says when to look at each
-- charge again, since nothing announces that a reply has expired.
local TOTAL = 'total'
local REVIEW_GRACE_MS = 60000
local REPLY_OVERHEAD_BYTES = 1000 -- about what a reply's hash and its places in the queue take
local LOG_OVERHEAD_BYTES = 4000 -- what a stream takes from its first entry on
local MAX_SHARE_OF_FREE_MEMORY = 3

-- Redis's allocator rounds up by as much as a quarter.
local function allocated(bytes)
  return math.ceil(bytes * 1.25)
end

-- The most bytes that the tenant may have, if `size` more would pass that. It is a multiple of what would
-- stay free, so that some always does.
local function exceeded_limit(tenant, size)
  if not args.memory then return nil end
  local used = math.max(args.memory_used, tonumber(redis.call('HGET', charges, TOTAL)) or 0)
  local assured = math.max(args.memory / 100, 2 ^ 20)
  local limit = math.floor(math.max(MAX_SHARE_OF_FREE_MEMORY * (args.memory - used - size), assured))
  if (tonumber(redis.call('HGET', charges, tenant)) or 0) + size > limit then return limit end
end

local function read_charge(id)
  local tenant, input, log = string.match(redis.call('HGET', charges, id) or '', '(%S+) (%d+) (%d+)')
  return tenant, tonumber(input), tonumber(log)
end

local function add_to_sums(tenant, bytes)
  for _, field in ipairs({tenant, TOTAL}) do
    if redis.call('HINCRBY', charges, field, string.format('%d', bytes)) <= 0 then redis.call('HDEL', charges, field) end
  end
end

-- Changes the sizes that are given. A reply that an earlier release submitted has no charge to change.
local function change_charge(id, input, log)
  local tenant, old_input, old_log = read_charge(id)
  if not tenant then return end
  input, log = input or old_input, log or old_log
  redis.call('HSET', charges, id, string.format('%s %d %d', tenant, input, log))
  add_to_sums(tenant, input + log - old_input - old_log)
end

local function drop_charge(id)
  local tenant, input, log = read_charge(id)
  if tenant then add_to_sums(tenant, -input - log) end
  redis.call('HDEL', charges, id)
  redis.call('ZREM', reviews, id)
end

-- Both keys last until the last review, and a while longer if that may find an open job.
local function review_in(id, milliseconds)
  redis.call('ZADD', reviews, now + milliseconds, id)
  local last = redis.call('ZRANGE', reviews, -1, -1, 'WITHSCORES')[2]
  if redis.call('EXISTS', jobs) == 1 then last = last + REVIEW_GRACE_MS end
  redis.call('PEXPIREAT', reviews, last)
  redis.call('PEXPIREAT', charges, last)
end

local function add_charge(id, tenant, input, lifetime)
  redis.call('HSET', charges, id, string.format('%s %d 0', tenant, input))
  add_to_sums(tenant, input)
  review_in(id, lifetime or queue_retention())
end
