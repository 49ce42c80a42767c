-- Stores ARGV[2] as the summary of a reply whose log ends at `args.cursor`. The log is then kept only for
-- the queue's retention. Returns the reply's entry among the finished ones, or nil if there is no such reply.
local reply, log = reply_keys(1)
local entry = redis.call('HGET', reply, 'finished')
if not entry or args.cursor ~= redis.call('XLEN', log) .. '-' .. last_attempt(log) then return nil end

if redis.call('HSETNX', reply, 'summary', ARGV[2]) == 1 then
  change_charge(KEPT .. args.id, nil, allocated(#ARGV[2]))
  if redis.call('PTTL', log) > queue_retention() then
    redis.call('PEXPIRE', log, queue_retention())
    review_in(args.id, queue_retention())
  end
end
return entry
