-- Ends a reply with a verdict, unless it has ended, or deletes it. Returns whether it existed.
local id, verdict, default_retention = ARGV[1], ARGV[2], tonumber(ARGV[3])
local reply, log = reply_keys(1)

local existed = redis.call('EXISTS', reply)
if existed == 0 or verdict == 'delete' then
  erase(id, reply, log)
  announce('news', id)
elseif redis.call('HEXISTS', reply, 'finished') == 0 then
  end_with_verdict(id, reply, log, verdict, default_retention)
end
return existed
