-- Jobs that wait for their user. Such a job's record is in `paused`, and not in `jobs`, which autoscalers count.
-- Its reply has two JSON objects by the numbers of its requests: `decisions`, whose values are JSON texts
-- that are never parsed here, and `due`, the times at which undecided ones are denied.

local function read_object(reply, field)
  return cjson.decode(redis.call('HGET', reply, field) or '{}')
end

local function denial(outcome)
  return cjson.encode({outcome = outcome})
end

local function resume(id, reply)
  local job = unpause(id)
  if not job then return end
  local deadline = redis.call('HGET', reply, 'deadline')
  if deadline then redis.call('ZADD', deadlines, deadline, id) end
  hand_over(job)
  tidy()
end

-- Stores a reply's decisions, of which some are new, and lets a worker act on them.
local function save_decisions(id, reply, decisions)
  redis.call('HSET', reply, 'decisions', cjson.encode(decisions))
  resume(id, reply)
end

-- Denies the requests that nobody has decided in time. Returns all of the reply's decisions.
local function deny_overdue(id, reply)
  local decisions, has_changed = read_object(reply, 'decisions'), false
  for number, due in pairs(read_object(reply, 'due')) do
    if not decisions[number] and tonumber(due) <= now then
      decisions[number], has_changed = denial('timed_out'), true
    end
  end
  if has_changed then save_decisions(id, reply, decisions) end
  return decisions
end

-- Takes a job that its worker has let go. It pauses if its log ends in a `paused` event, unless one of its
-- requests has been decided meanwhile. Otherwise it goes to the next worker.
local function pause_or_hand_over(job, reply, log)
  local last = redis.call('XREVRANGE', log, '+', '-', 'COUNT', 1)[1]
  if not last or last[2][3] ~= 'paused' then return hand_over(job) end

  local event, decisions, due = cjson.decode(last[2][4]), read_object(reply, 'decisions'), read_object(reply, 'due')
  local numbers, wakeup = {}, tonumber(redis.call('HGET', reply, 'deadline')) or math.huge
  for index, number in ipairs(event.waits_for) do
    numbers[index] = string.format('%d', number)
    if decisions[numbers[index]] then return hand_over(job) end
  end
  if (tonumber(redis.call('HGET', paused_tenants, job.tenant)) or 0) >= MAX_PAUSED_PER_TENANT then
    for _, number in ipairs(numbers) do decisions[number] = denial('over_limit') end
    save_decisions(job.id, reply, decisions)
    return hand_over(job)
  end

  for _, number in ipairs(numbers) do
    due[number] = due[number] or string.format('%.0f', now + event.timeout * 1000)
    wakeup = math.min(wakeup, tonumber(due[number]))
  end
  redis.call('HSET', reply, 'due', cjson.encode(due))
  move(job, 'paused', wakeup)
  -- Charges expire with their last review, which no worker may be there to put off.
  if read_charge(job.id) then review_in(job.id, math.max(wakeup - now, 0) + queue_retention()) end
end

-- Whether a job with these needs has a tool that asks for approval on some worker. See guard.lua.
local function is_guarded(needs)
  for requirement in string.gmatch(needs, '([^,]+),') do
    if (tonumber(redis.call('ZSCORE', guarded, requirement)) or 0) >= now then return true end
  end
  return false
end
