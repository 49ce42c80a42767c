-- Adds entries to any of a worker's logs. `args.appends` has five values for each `Append`: its reply's id,
-- its attempt, `before`, the number of its entries, and its changes or false. The entries follow in ARGV.
-- Returns for each the length of its log, CLOSED, the verdict that has ended it, or FENCED.
local HEAD_LENGTH, NO_CHANGES = 5, {}
local changed, tokens, room = {}, 0, {}

-- Why a worker no longer holds a job. The notice of a verdict can come late, or not at all.
local function fenced(log)
  local last = redis.pcall('XREVRANGE', log, '+', '-', 'COUNT', 1)[1]
  return last and last[2][3] == VERDICT and last[2][4] or FENCED
end

-- Whether a peer has a slot for the job that no other handed-over job is about to take. A suspect stays,
-- since a peer may have to refuse it whatever its slots.
local function can_be_handed_over(job)
  room[job.needs] = room[job.needs] or room_for(job.needs, args.worker)
  return job.deaths < SUSPECT_AFTER and room[job.needs] > count_handed_over()
end

local function damaged(id, attempt, reply, log)
  erase(id, reply, log)
  redis.call('ZREM', held, attempt .. id)
  return FENCED
end

-- The author, kind and payload of one of an `Append`'s entries.
local function unpack_entry(entry, attempt)
  local _, last, author, kind = string.find(entry, '^ (%S*) (%S*) ')
  if not last then return attempt, 'token', entry end
  return author, kind, string.sub(entry, last + 1)
end

-- `head` is where its values start in `args.appends`, and `at` where its entries start in ARGV.
local function append(head, at, reply, log)
  local id, attempt, before, count, changes = unpack(args.appends, head, head + HEAD_LENGTH - 1)
  changes = changes or NO_CHANGES
  if not redis.call('ZSCORE', held, attempt .. id) then return fenced(log) end

  local length = redis.pcall('XLEN', log)
  if type(length) ~= 'number' or redis.call('EXISTS', reply) == 0 then return damaged(id, attempt, reply, log) end
  if length < before then return length end -- a gap: the worker resends from there

  -- In the same step as the entries, so that a worker that would misread them can never claim the job.
  local job = (changes.needs or changes.afterwards) and load_job(id)
  if job and changes.needs then
    job.needs = changes.needs
    save_job(job)
  end

  if count > 0 then changed[#changed + 1] = id end
  for number = length + 1, before + count do
    local author, kind, payload = unpack_entry(ARGV[at + number - before - 1], attempt)
    if not add_entry(log, number, author, kind, payload) then return damaged(id, attempt, reply, log) end
    if kind == 'token' then tokens = tokens + 1 end
  end
  for key, home in pairs(changes.homes or NO_CHANGES) do set_home(key, home) end
  if (changes.size or 0) > 0 then change_charge(id, nil, changes.size + LOG_OVERHEAD_BYTES) end
  local stays = changes.afterwards == 'offering' and not (job and can_be_handed_over(job))
  if not changes.afterwards or stays then return before + count end

  redis.call('ZREM', held, attempt .. id)
  if changes.afterwards == 'finishing' then
    retire(id)
    archive(id, reply, log, args.retention, changes.is_refused)
  elseif job then
    pause_or_hand_over(job, reply, log)
  end
  return CLOSED
end

local results, at = {}, 2
for index = 1, #args.appends / HEAD_LENGTH do
  local head = (index - 1) * HEAD_LENGTH + 1
  results[index] = append(head, at, reply_keys(index))
  at = at + args.appends[head + 3]
end
if tokens > 0 and redis.call('EXISTS', state) == 1 then redis.call('HINCRBY', state, 'tokens', tokens) end
if #changed > 0 then announce(NEWS_CHANNEL, table.concat(changed, ' ')) end
return results
