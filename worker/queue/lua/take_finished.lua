-- Gives a group up to `args.count` finished replies: those that were never acknowledged, else new ones.
-- Returns for each the id of its entry and its own.
local group, count = args.group, args.count

if redis.call('EXISTS', finished) == 0 then return {} end
local created = redis.pcall('XGROUP', 'CREATE', finished, group, '0')
local failure = type(created) == 'table' and created.err
if failure and not string.find(tostring(failure), 'already exists') then return created end

local from, entries = '0-0', nil
repeat
  local claimed = redis.call('XAUTOCLAIM', finished, group, CONSUMER, args.redeliver_after, from, 'COUNT', count)
  local stuck = claimed[1] == from
  from, entries = claimed[1], claimed[2]
until entries[1] or stuck or from == '0-0'
if not entries[1] then
  local fresh = redis.call('XREADGROUP', 'GROUP', group, CONSUMER, 'COUNT', count, 'STREAMS', finished, '>')
  entries = fresh and fresh[1] and fresh[1][2] or {}
end
local taken = {}
for index, entry in ipairs(entries) do taken[index] = {entry[1], entry[2][2]} end
return taken
