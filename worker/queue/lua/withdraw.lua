-- Takes back a submit whose caller never learned how it went, whether it has arrived or is still to come.
if now <= args.not_after then
  redis.call('ZREMRANGEBYSCORE', withdrawn, '-inf', now - 1)
  redis.call('ZADD', withdrawn, args.not_after, args.nonce)
  keep_for(withdrawn, args.not_after - now + 1)
end
for index, id in ipairs(args.ids) do
  local reply, log = reply_keys(index)
  local nonce, has_key, has_ended = unpack(redis.call('HMGET', reply, 'nonce', 'identity', 'finished'))
  if nonce == args.nonce and redis.call('XLEN', log) == 0 then
    erase(id, reply, log)
  elseif nonce == args.nonce and not has_ended and not has_key then
    -- With a key it goes on instead: a repeat must find it, or its tools would run twice.
    end_with_verdict(id, reply, log, 'cancelled')
  end
end
