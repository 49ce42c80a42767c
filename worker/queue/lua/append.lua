-- Adds entries to any of a worker's logs. `args.appends` are as store.py's `Append`, but end in a count
-- of entries. Returns for each the length of its log, FENCED or CLOSED.
local changed, tokens = {}, 0

-- `at` is where its entries start in ARGV.
local function append(head, at, reply, log)
  local id, attempt, afterwards, needs, before, count = unpack(head)
  if not redis.call('ZSCORE', held, attempt .. id) then return FENCED end

  local function damaged()
    erase(id, reply, log)
    redis.call('ZREM', held, attempt .. id)
    return FENCED
  end

  local length = redis.pcall('XLEN', log)
  if type(length) ~= 'number' or redis.call('EXISTS', reply) == 0 then return damaged() end
  if length < before then return length end -- a gap: the worker resends from there

  -- In the same step as the entries, so that a worker that would misread them can never claim the job.
  local job = (needs ~= '' or afterwards ~= 'open') and load_job(id)
  if job and needs ~= '' then
    job.needs = needs
    save_job(job)
  end

  changed[#changed + 1] = id
  for number = length + 1, before + count do
    local entry = at + 3 * (number - before - 1)
    if not add_entry(log, number, ARGV[entry], ARGV[entry + 1], ARGV[entry + 2]) then return damaged() end
    if ARGV[entry + 1] == 'token' then tokens = tokens + 1 end
  end
  if afterwards == 'open' then return before + count end

  redis.call('ZREM', held, attempt .. id)
  if afterwards == 'finishing' then
    retire(id)
    archive(id, reply, log, args.retention)
  elseif job then
    move(job, 'waiting', FRONT)
  end
  return CLOSED
end

local results, at = {}, 2
for index, head in ipairs(args.appends) do
  results[index] = append(head, at, reply_keys(index))
  at = at + 3 * head[#head]
end
if tokens > 0 and redis.call('EXISTS', state) == 1 then redis.call('HINCRBY', state, 'tokens', tokens) end
if #changed > 0 then announce(NEWS_CHANNEL, table.concat(changed, ' ')) end
return results
