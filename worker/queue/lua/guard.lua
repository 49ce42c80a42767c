-- Notes which of a worker's tools ask for approval. A worker of the first release would run a tool of the
-- same name unasked, so submit.lua keeps such jobs from it. The note outlasts a restart of all newer workers.
redis.call('ZREMRANGEBYSCORE', guarded, '-inf', now)
for requirement in string.gmatch(args.tools, '([^,]+),') do
  redis.call('ZADD', guarded, now + args.retention, requirement)
end
keep_for(guarded, args.retention)
