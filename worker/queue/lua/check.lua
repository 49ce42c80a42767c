-- Tells idle readers how their replies stand, and ends those that no worker will end in time.
-- It also denies what a paused reply has waited too long for.
-- Returns for each the fields of a `ReplyStatus`, or none if it is gone.
local function check(id, reply, log)
  if redis.call('EXISTS', reply) == 0 then
    erase(id, reply, log)
    return {}
  end
  end_if_late(id)
  local job_state, ahead = 'ended', false
  if redis.call('HEXISTS', reply, 'finished') == 0 then
    local job = load_job(id)
    if job then job_state, ahead = state_of(job) end
    local is_paused = not job and redis.call('HEXISTS', paused, id) == 1
    local is_lost = not (job and job_state or is_paused)
    if is_lost or (tonumber(redis.call('HGET', reply, 'deadline')) or math.huge) <= now then
      end_with_verdict(id, reply, log, is_lost and 'lost' or 'expired')
      job_state, ahead = 'ended', false
    elseif is_paused then
      -- Every idle reader comes here each second, and the decisions can be large.
      if (tonumber(redis.call('ZSCORE', wakeups, id)) or 0) <= now then deny_overdue(id, reply) end
      job_state = 'paused'
      if redis.call('HEXISTS', paused, id) == 0 then job_state, ahead = state_of(load_job(id)) end
    end
  elseif redis.call('HEXISTS', reply, 'secrets') == 1 or redis.call('ZSCORE', wakeups, id) then
    -- A script of the first release ended it, and knew of neither secrets nor pauses.
    redis.call('HDEL', reply, 'secrets')
    retire(id)
  end
  local length, about = redis.call('XLEN', log), redis.call('HMGET', reply, 'model', 'tenant', 'submitted')
  if job_state == 'ended' and length == 0 then return {} end
  return {job_state, ahead or false, length, last_attempt(log), unpack(about)}
end

local results = {}
for index, id in ipairs(args.ids) do results[index] = check(id, reply_keys(index)) end
return results
