-- Returns the attachment and the summary of each of `args.ids`, or nothing for one that is gone or is not
-- `args.tenant`'s. With `args.renew`, those that have ended are kept for their full time again.
local function read(id, reply)
  local tenant, attachment, summary, keep, has_ended =
    unpack(redis.call('HMGET', reply, 'tenant', 'attachment', 'summary', 'keep_for', 'finished'))
  if not attachment or tenant ~= (args.tenant or tenant) then return {} end
  if args.renew and has_ended then
    keep_for(reply, math.max(tonumber(keep) or 0, queue_retention()))
    review_in(KEPT .. id, redis.call('PTTL', reply))
  end
  return {attachment, summary, has_ended}
end

local results = {}
for index, id in ipairs(args.ids) do results[index] = read(id, reply_keys(index)) end
return results
