-- Moves the next job into a worker's hands. Returns its id, deaths and strikes, or nothing.
local attempt, lease, most_deaths = ARGV[1], tonumber(ARGV[2]), ARGV[3]

local function next_job()
  while true do
    local line, score = suspects, FRONT
    local member = redis.call('ZRANGEBYSCORE', suspects, '-inf', most_deaths, 'LIMIT', 0, 1)[1]
    if not member then
      local first = redis.call('ZRANGE', waiting, 0, 0, 'WITHSCORES')
      line, member, score = waiting, first[1], tonumber(first[2])
    end
    if not member then return nil end
    local job = load_job(string.sub(member, TICKET_LENGTH + 1))
    if job and job.attempt == NOBODY and job.ticket .. job.id == member then return job, score end
    redis.call('ZREM', line, member) -- its record was evicted
  end
end

local job, score = next_job()
if not job then return {} end
if score ~= FRONT then redis.call('HSET', turns, 'serving:' .. string.match(job.lane, '^%d+'), score) end
lift(job)
job.attempt = attempt
save_job(job)
redis.call('ZADD', held, 0, attempt .. job.id)
-- A claim can arrive after its worker was dismissed. Without a lease, nobody would free the job.
redis.call('ZADD', workers, now + lease, string.sub(attempt, 1, WORKER_ID_LENGTH))
return {job.id, job.deaths, job.strikes}
