-- Ends a reply with a verdict, unless it has ended, or deletes it. A worker names its attempt, and can
-- end only a job that it still holds.
local reply, log = reply_keys(1)

if args.attempt and not redis.call('ZSCORE', held, args.attempt .. args.id) then return end
if args.if_length and redis.call('XLEN', log) ~= args.if_length then return end
if args.verdict == 'delete' or redis.call('EXISTS', reply) == 0 then
  erase(args.id, reply, log)
  announce(NEWS_CHANNEL, args.id)
elseif redis.call('HEXISTS', reply, 'finished') == 0 then
  end_with_verdict(args.id, reply, log, args.verdict)
end
