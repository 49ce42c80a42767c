-- Queues the jobs `args.ids`, all or none. ARGV[2] is their request, and ARGV[3] the part of it that says
-- whose it is. ARGV[4], unless empty, is that part with metadata that is too large to store for each copy.
-- ARGV[5], unless empty, is an attachment.
-- Returns a list that starts with 'queued' (now or before), 'late', 'conflict', 'partitioned', 'tenant full',
-- 'full', 'memory', 'down' or 'unmet'. After 'unmet' comes what each live worker offers.
local ids, priority, tenant = args.ids, args.priority, args.tenant
local request, owner, shared_owner, attachment = ARGV[2], ARGV[3], ARGV[4], ARGV[5]
local TURNS_PER_PRIORITY = 1e12

-- With no worker to ask, any requirement may be met: the fleet may be about to scale up from zero.
-- A worker whose lease has lapsed may still come back until it is dismissed, as all do after Redis was away.
local function unmet()
  if not first_lacking(args.needs, '') then return nil end
  local answer, asked = {'unmet'}, false
  for _, worker in ipairs(redis.call('ZRANGE', workers, 0, -1, 'REV')) do
    local _, activity, offers = read_roster(worker)
    if offers and not first_lacking(args.needs, offers) then return nil end
    if offers and tonumber(redis.call('ZSCORE', workers, worker)) >= now then
      answer[#answer + 1] = offers
      asked = asked or activity ~= 'draining'
    end
  end
  return asked and answer
end

-- Whether there are workers, and each has paused because its backend is down.
local function is_down()
  local any = false
  for _, worker in ipairs(redis.call('ZRANGEBYSCORE', workers, now, '+inf')) do
    local activity = activity_of(worker)
    if activity ~= 'paused' and activity ~= 'missing' then return false end
    any = any or activity == 'paused'
  end
  return any
end

-- Past the waiting limit, and up to twice that, a tenant is still let in while it has less than an equal
-- share of the limit. So one tenant can use all of it, and yet lock nobody out.
local function has_room_to_wait(open)
  local total = redis.call('ZCARD', waiting) + #ids
  if total <= args.max_waiting then return true end
  local sharers = redis.call('HLEN', tenants) + (open == 0 and 1 or 0)
  return total <= 2 * args.max_waiting and open + #ids <= math.ceil(args.max_waiting / sharers)
end

local home = args.conversation and find_home(args.earlier_turns)

local function store(index, id)
  local reply, log = reply_keys(index)
  if args.identity then
    redis.call('HSET', reply, 'digest', args.digest) -- unlike a deletion, a full Redis refuses this
    erase(id, reply, log) -- what an earlier reply with this key has left behind
  end
  -- A full Redis refuses a script's first write, and with it the whole script.
  redis.call(
    'HSET', reply, 'request', #ids == 1 and request or owner, 'digest', args.digest,
    'nonce', args.nonce, 'model', args.model, 'tenant', args.tenant_name, 'submitted', now
  )
  if #ids > 1 then redis.call('HSET', reply, 'copy', index - 1) else redis.call('HSET', reply, 'owner', owner) end
  if attachment ~= '' then redis.call('HSET', reply, 'attachment', attachment, 'keep_for', args.keep_for or 0) end
  if args.secrets then redis.call('HSET', reply, 'secrets', args.secrets) end
  if args.pause_for then redis.call('HSET', reply, 'pause_for', args.pause_for) end
  if args.conversation then redis.call('HSET', reply, 'conversation', args.conversation) end
  if home then redis.call('HSET', reply, 'home', home) end
  if args.bound then redis.call('HSET', reply, 'bound', 1) end
  if args.payer then redis.call('HSET', reply, 'payer', args.payer) end
  if args.unlisted then redis.call('HSET', reply, 'unlisted', 1) end
  if args.identity then redis.call('HSET', reply, 'identity', args.identity, 'birth', microseconds) end
  if args.max_wait then redis.call('ZADD', start_by, now + args.max_wait, id) end
  if args.lifetime then
    redis.call('HSET', reply, 'deadline', now + args.lifetime)
    redis.call('ZADD', deadlines, now + args.lifetime, id)
  end
end

local function enqueue(id)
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
  return job
end

-- Every release stores and compares `digest`. Unlike it, `identity` ignores the order of JSON keys.
local digest, identity, nonce = unpack(redis.call('HMGET', reply_keys(1), 'digest', 'identity', 'nonce'))
if digest and digest ~= args.digest and identity ~= args.identity then return {'conflict'} end
if digest then
  -- Another call has now been given these replies, so the first can no longer withdraw them.
  for index = 1, nonce ~= args.nonce and #ids or 0 do redis.call('HDEL', reply_keys(index), 'nonce') end
  return {'queued'}
end
if now > (args.not_after or now) or redis.call('ZSCORE', withdrawn, args.nonce) then return {'late'} end
local model, partitioned = unpack(redis.call('HMGET', state, 'model', 'partitioned'))
if not args.is_routed and (tonumber(partitioned) or 0) > now then return {'partitioned'} end
local refusal = unmet()
if refusal then return refusal end
if args.fail_fast and is_down() then return {'down'} end
local open = tonumber(redis.call('HGET', tenants, tenant)) or 0
local paused_count = tonumber(redis.call('HGET', paused_tenants, tenant)) or 0
if open + paused_count + #ids > (args.max_open or math.huge) then return {'tenant full'} end
if not has_room_to_wait(open) then return {'full'} end
local size_of_each = #owner + allocated(#attachment + #(args.secrets or '')) + REPLY_OVERHEAD_BYTES
local request_size = allocated(#request + #shared_owner)
local limit = exceeded_limit(tenant, request_size + #ids * size_of_each)
if limit then
  review_charges()
  return {'memory', limit}
end

-- After `unmet`, so that the job waits while only workers of the first release are up.
if is_guarded(args.needs) then args.needs = args.guarded_needs end
local stem, job = stem_of(ids[1]), nil
for index, id in ipairs(ids) do store(index, id) end
-- Copies of an earlier request under this idempotency key must not read this one's input.
for _, stale in ipairs(args.identity and copies_of(stem) or {}) do
  retire(stale.id, 'lost')
  redis.call('HDEL', prefix .. 'reply:' .. stale.id, 'secrets')
end
for _, id in ipairs(ids) do
  job = enqueue(id)
  add_charge(id, tenant, size_of_each + (#ids == 1 and request_size or 0))
end
if #ids > 1 then
  redis.call('HSET', copies, stem, table.concat(ids, ' '))
  redis.call('HSET', inputs, stem, request)
  redis.call('DEL', owner_key(stem))
  if shared_owner ~= '' then
    redis.call('HSET', owner_key(stem), 'owner', shared_owner)
    for _, id in ipairs(ids) do redis.call('HSET', owner_key(stem), id, 1) end
  end
  drop_charge(stem)
  add_charge(stem, tenant, request_size)
end
-- With a key, erasing an earlier reply can have removed the queue's state.
if not model or args.identity then redis.call('HSET', state, 'model', args.model) end
review_charges()
tidy()
if not (home and call_home(job, home)) then call_worker(job) end
return {'queued'}
