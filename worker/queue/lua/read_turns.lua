-- Returns the turns of the thread that ends in `args.id`, latest first, or none if one of them is gone.
local turns_found, id = {}, args.id
while id do
  local content, parent = unpack(redis.call('HMGET', turn_key(id), 'content', 'parent'))
  if not content then return {} end
  turns_found[#turns_found + 1], id = content, parent
end
return turns_found
