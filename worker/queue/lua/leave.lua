-- A worker signs off. Its jobs are handed over, and share the blame if it failed.
-- Returns how many live workers remain.
dismiss(args.worker, args.failed)
tidy()
return redis.call('ZCOUNT', workers, now, '+inf')
