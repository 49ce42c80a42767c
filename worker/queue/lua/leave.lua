-- A worker signs off. Its jobs are handed over, and share the blame if it failed.
-- Returns how many live workers remain.
local worker, failed = ARGV[1], ARGV[2] == '1'

dismiss(worker, failed)
tidy()
return redis.call('ZCOUNT', workers, now, '+inf')
