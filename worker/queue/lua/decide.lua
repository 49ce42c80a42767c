-- Stores decisions about a reply's requests, all or none. `args.requests` has for each its number, and the
-- number and attempt of its log entry. The decisions follow in ARGV.
-- Returns 1, or 0 if the reply is no longer as the caller read it.
local reply, log = reply_keys(1)
if #args.requests == 0 then return 1 end
if not is_open(args.id) or redis.call('HEXISTS', reply, 'finished') == 1 then return 0 end

local decisions = deny_overdue(args.id, reply)
for index, request in ipairs(args.requests) do
  local number, place, attempt = unpack(request)
  -- After a failover, the log can have another request in that place.
  local entry = redis.call('XREVRANGE', log, place .. '-0', place .. '-0')[1]
  if decisions[number] or not entry or string.match(entry[2][2], '^[^<]*') ~= attempt then return 0 end
  decisions[number] = ARGV[index + 1]
end
save_decisions(args.id, reply, decisions)
local _, input = read_charge(args.id)
for index = 2, #ARGV do input = input and input + #ARGV[index] end
change_charge(args.id, input)
return 1
