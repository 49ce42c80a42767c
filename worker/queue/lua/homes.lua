-- A conversation's home is the worker that served its last turn, followed by that worker's model server if
-- it has several. `homes` has one for each key of conversation.py, and `home_ends` says until when.
local NO_HOME = '*' -- of a key that chats in different places have in common

-- The hash of a reply that the caller of a script has not named. It is in the queue's slot.
local function reply_key(id)
  return prefix .. 'reply:' .. id
end

local function worker_in(home)
  return string.sub(home, 1, WORKER_ID_LENGTH)
end

-- The home of the first of these keys that is known.
local function find_home(keys)
  for _, home in ipairs(keys[1] and redis.call('HMGET', homes, unpack(keys)) or {}) do
    if home then return home ~= NO_HOME and home or nil end
  end
end

-- A key that turns up in a second place belongs to several chats, as "Hi" does, and must not draw them all
-- to one worker. But a conversation with a name, or one whose job was handed over, has only moved.
local function set_home(key, home, has_moved)
  local MAX_LIFETIME_MS = 15 * 60000
  local known = redis.call('HGET', homes, key) or home
  local shorter = math.min(#known, #home) -- a claim does not know the server yet
  if string.sub(known, 1, shorter) == string.sub(home, 1, shorter) then
    home = #known > #home and known or home
  elseif not has_moved and string.sub(key, 1, #NAMED) ~= NAMED then
    home = NO_HOME
  end
  redis.call('HSET', homes, key, home)
  redis.call('ZADD', home_ends, now + math.min(args.retention, MAX_LIFETIME_MS), key)
end

local function forget_old_homes()
  local keys = redis.call('ZRANGEBYSCORE', home_ends, '-inf', now, 'LIMIT', 0, 1024)
  if not keys[1] then return end
  redis.call('HDEL', homes, unpack(keys))
  redis.call('ZREM', home_ends, unpack(keys))
end

-- Wakes the worker that is home to a new job. False if that one cannot run it, or is not waiting for a job.
local function call_home(job, home)
  local worker = worker_in(home)
  local _, _, offers = read_roster(worker)
  if not offers or first_lacking(job.needs, offers) then return false end
  return redis.call('ZREM', idle, worker) == 1 and announce(WORKER_CHANNEL .. worker, '') > 0
end

-- Whether a worker holds `factor` times the mean of the other ready workers, and `more` jobs besides.
local function is_busier(worker, factor, more)
  local load = count_held(worker)
  if load < more then return false end
  local others = redis.call('ZCOUNT', workers, now, '+inf') - (redis.call('HGET', state, 'unready') or 0) - 1
  return others > 0 and load >= (redis.call('ZCARD', held) - load) / others * factor + more
end

-- Whether a worker is so much busier than the others that a warm cache does not make up for it.
local function is_overloaded(worker)
  return is_busier(worker, 1.25, 4)
end

-- Orders `idle` by load. Among equals the one that has waited longest is first, so that even conversations
-- which begin one at a time are spread out.
local function idle_score(worker)
  return count_held(worker) + (args.elsewhere or 0) + now / 1e13
end
