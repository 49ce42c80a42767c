-- Describes the queue: its model, its count of tokens, its waiting, running and poisoned jobs, its workers,
-- and its paused jobs.
local listed = {}
for index, worker in ipairs(redis.call('HKEYS', roster)) do
  local _, _, _, description = read_roster(worker)
  listed[index] = {worker, activity_of(worker), count_held(worker), description}
end
local model, tokens = unpack(redis.call('HMGET', state, 'model', 'tokens'))
local running = redis.call('ZCARD', held)
local waiting_count = math.max(redis.call('HLEN', jobs) - running, 0)
local given_up = redis.call('ZRANGEBYSCORE', poisoned, now, '+inf')
return {model, tokens, waiting_count, running, given_up, listed, redis.call('HLEN', paused)}
