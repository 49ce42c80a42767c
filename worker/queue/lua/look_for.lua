-- Tells a client whether this partition has served a turn with one of `args.keys`, the likeliest first.
-- Returns the fields of a `Sighting`.
local open = redis.call('HLEN', jobs)
for rank, key in ipairs(args.keys) do
  local kept_until = redis.call('ZSCORE', home_ends, key)
  if kept_until then return {open, rank, tonumber(kept_until)} end
end
return {open}
