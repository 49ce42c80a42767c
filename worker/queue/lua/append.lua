-- Adds entries to all of a worker's logs.
-- ARGV: retention, then for each reply: id, attempt, what to do afterwards ('keep', 'finish' or
-- 'release'), how many entries come before these, how many these are, and three values for each.
-- Returns for each reply the length of its log, FENCED or CLOSED.
local FENCED, CLOSED = -1, -2
local retention = tonumber(ARGV[1])
local changed, tokens = {}, 0

local function append(at, reply, log)
  local id, attempt, afterwards = ARGV[at], ARGV[at + 1], ARGV[at + 2]
  local before, count = tonumber(ARGV[at + 3]), tonumber(ARGV[at + 4])
  if not redis.call('ZSCORE', held, attempt .. id) then return FENCED end

  local function damaged()
    erase(id, reply, log)
    redis.call('ZREM', held, attempt .. id)
    return FENCED
  end

  local length = redis.pcall('XLEN', log)
  if type(length) ~= 'number' or redis.call('EXISTS', reply) == 0 then return damaged() end
  if length < before then return length end -- a gap: the worker resends from there

  changed[#changed + 1] = id
  for number = length + 1, before + count do
    local entry = at + 5 + 3 * (number - before - 1)
    if not add_entry(log, number, ARGV[entry], ARGV[entry + 1], ARGV[entry + 2]) then return damaged() end
    if ARGV[entry + 1] == 'token' then tokens = tokens + 1 end
  end
  if afterwards == 'keep' then return before + count end

  local job = load_job(id)
  redis.call('ZREM', held, attempt .. id)
  if afterwards == 'finish' then
    retire(id)
    archive(id, reply, log, retention)
  elseif job then
    hand_over(job)
  end
  return CLOSED
end

local results, at = {}, 2
while at <= #ARGV do
  results[#results + 1] = append(at, reply_keys(#results + 1))
  at = at + 5 + 3 * ARGV[at + 4]
end
if tokens > 0 and redis.call('EXISTS', state) == 1 then redis.call('HINCRBY', state, 'tokens', tokens) end
if #changed > 0 then announce('news', table.concat(changed, ' ')) end
return results
