-- Gives a group its next finished reply: one that was never acknowledged, else a new one.
-- Returns the entry's id and the reply's, or nothing.
local group, redeliver_after = args.group, args.redeliver_after
local CONSUMER = 'reader' -- entries are told apart by idle time, so one name serves all

if redis.call('EXISTS', finished) == 0 then return {} end
redis.pcall('XGROUP', 'CREATE', finished, group, '0')

local from, entry = '0-0', nil
repeat
  local claimed = redis.call('XAUTOCLAIM', finished, group, CONSUMER, redeliver_after, from, 'COUNT', 1)
  local stuck = claimed[1] == from
  from, entry = claimed[1], claimed[2][1]
until entry or stuck or from == '0-0'
if not entry then
  local fresh = redis.call('XREADGROUP', 'GROUP', group, CONSUMER, 'COUNT', 1, 'STREAMS', finished, '>')
  entry = fresh and fresh[1] and fresh[1][2][1]
end
return entry and {entry[1], entry[2][2]} or {}
