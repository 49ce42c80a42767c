-- Lets go of the turn `args.id`. A turn is held by its own reply and by each turn that follows it, and is
-- removed once nothing holds it.
local id, holder = args.id, args.id
while id and redis.call('HDEL', turn_key(id), 'held:' .. holder) == 1 do
  if redis.call('HINCRBY', turn_key(id), 'holders', -1) > 0 then return end
  local parent = redis.call('HGET', turn_key(id), 'parent')
  redis.call('DEL', turn_key(id))
  drop_charge(TURN_KEY .. id)
  id, holder = parent, id
end
