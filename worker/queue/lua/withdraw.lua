-- Takes back a submit whose caller never learned how it went, whether it has arrived or is still to come.
if now <= args.not_after then
  redis.call('ZREMRANGEBYSCORE', withdrawn, '-inf', now - 1)
  redis.call('ZADD', withdrawn, args.not_after, args.nonce)
  keep_for(withdrawn, args.not_after - now + 1)
end
-- With a key, a request that has begun goes on whole: a repeat must find every copy, or tools would run twice.
local has_key, has_begun = false, false
for index = 1, #args.ids do
  local reply, log = reply_keys(index)
  has_key = has_key or redis.call('HEXISTS', reply, 'identity') == 1
  has_begun = has_begun or redis.call('XLEN', log) > 0
end
if has_key and has_begun then return end
for index, id in ipairs(args.ids) do
  local reply, log = reply_keys(index)
  local nonce, has_ended = unpack(redis.call('HMGET', reply, 'nonce', 'finished'))
  if nonce == args.nonce and redis.call('XLEN', log) == 0 then
    erase(id, reply, log)
  elseif nonce == args.nonce and not has_ended then
    end_with_verdict(id, reply, log, 'cancelled')
  end
end
