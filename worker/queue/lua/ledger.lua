-- One part of the ledger, which records what API keys and their users have used and reserved.
-- `args.action` names one of the functions at the end. Each is safe to send twice.
local due = KEYS[2] -- all of this part's reservations, by when to look at each again
local part = string.match(due, '^.*:')

local WINDOWS = {minute = 60000, day = 86400000}
local SLOTS_PER_WINDOW = 60
local MIN_REVIEW_MS, MAX_REVIEW_MS = 500, 10000

-- These keys are in the slot of `due`. They are not among KEYS, because a reservation names its own.
local function reservations_key(account)
  return part .. 'reservations:' .. account
end

local function balance_keys(account, user)
  local key = part .. 'use:' .. account
  return user == '-' and {key} or {key, key .. ':' .. user}
end

-- A window is stored as its slots, oldest first. A slot is what was used within a sixtieth of the window,
-- and counts until a whole window after the last of that use.
local function load_balance(key)
  local open, reserved = unpack(redis.call('HMGET', key, 'open', 'reserved'))
  local balance = {key = key, open = tonumber(open) or 0, reserved = tonumber(reserved) or 0}
  for window, length in pairs(WINDOWS) do
    local slots = {}
    for last, requests, prompt, completion in
      string.gmatch(redis.call('HGET', key, window) or '', '(%d+) (%d+) (%d+) (%d+),')
    do
      local slot = {tonumber(last), tonumber(requests), tonumber(prompt), tonumber(completion)}
      if slot[1] + length > now then slots[#slots + 1] = slot end
    end
    balance[window] = slots
  end
  return balance
end

local function save_balance(balance)
  local open, reserved = math.max(balance.open, 0), math.max(balance.reserved, 0)
  redis.call('HSET', balance.key, 'open', string.format('%d', open), 'reserved', string.format('%d', reserved))
  for window in pairs(WINDOWS) do
    local texts = {}
    for index, slot in ipairs(balance[window]) do texts[index] = string.format('%d %d %d %d,', unpack(slot)) end
    redis.call('HSET', balance.key, window, table.concat(texts))
  end
  redis.call('PEXPIRE', balance.key, WINDOWS.day)
end

-- The balances that this call has read. They are written back once, at its end.
local loaded = {}

local function balances_of(account, user)
  local found = {}
  for index, key in ipairs(balance_keys(account, user)) do
    loaded[key] = loaded[key] or load_balance(key)
    found[index] = loaded[key]
  end
  return found
end

local function save_balances()
  for _, balance in pairs(loaded) do save_balance(balance) end
end

local function slot_at(balance, window, time)
  local width = WINDOWS[window] / SLOTS_PER_WINDOW
  for _, slot in ipairs(balance[window]) do
    if math.floor(slot[1] / width) == math.floor(time / width) then return slot end
  end
end

local function add_use(balance, requests, prompt, completion)
  for window in pairs(WINDOWS) do
    local slot = slot_at(balance, window, now)
    if slot then
      slot[1], slot[2], slot[3], slot[4] = now, slot[2] + requests, slot[3] + prompt, slot[4] + completion
    else
      table.insert(balance[window], {now, requests, prompt, completion})
    end
  end
end

local function take_back_request(balance, time)
  for window in pairs(WINDOWS) do
    local slot = slot_at(balance, window, time)
    if slot then slot[2] = math.max(slot[2] - 1, 0) end
  end
end

-- How much of a limit is taken. The limits have the names that the keys file gives them.
local function taken(balance, limit)
  if limit == 'max_open' then return balance.open end
  local counter, window = string.match(limit, '(%a+)_per_(%a+)')
  local sum = counter == 'tokens' and balance.reserved or 0
  for _, slot in ipairs(balance[window]) do sum = sum + (counter == 'tokens' and slot[3] + slot[4] or slot[2]) end
  return sum
end

local function described(balances)
  local rows = {}
  for index, it in ipairs(balances) do rows[index] = {now, it.open, it.reserved, it.minute, it.day} end
  return rows
end

local function load_reservation(name)
  local account = string.match(name, '^[^:]*')
  local record = redis.call('HGET', reservations_key(account), name)
  if not record then return nil end
  local user, tokens, requests, made, queued_by = string.match(record, '(%S+) (%d+) (%d+) (%d+) (%d+)')
  return {
    name = name, account = account, user = user, tokens = tonumber(tokens), requests = tonumber(requests),
    made = tonumber(made), queued_by = tonumber(queued_by),
  }
end

-- A reservation is looked at less often as it ages, and lasts for as long as a gateway keeps looking.
local function review_later(reservation)
  local delay = math.min(math.max(math.floor((now - reservation.made) / 4), MIN_REVIEW_MS), MAX_REVIEW_MS)
  redis.call('ZADD', due, now + delay, reservation.name)
  local keys = {due, reservations_key(reservation.account), unpack(balance_keys(reservation.account, reservation.user))}
  for _, key in ipairs(keys) do redis.call('PEXPIRE', key, WINDOWS.day) end
end

-- Ends a reservation, and returns the balances that it was held against.
local function release(reservation)
  redis.call('HDEL', reservations_key(reservation.account), reservation.name)
  redis.call('ZREM', due, reservation.name)
  local balances = balances_of(reservation.account, reservation.user)
  for _, balance in ipairs(balances) do
    balance.open, balance.reserved = balance.open - 1, balance.reserved - reservation.tokens
  end
  return balances
end

local actions = {}

-- Makes the reservations `args.names`, all or none. Each of `args.ceilings` is the index of a balance, a
-- limit, and the most that may be taken of it so far. Returns 1 or 0, and the balances.
function actions.reserve()
  local balances = balances_of(args.account, args.user)
  if load_reservation(args.names[1]) then return {1, described(balances)} end
  local has_room = false
  for _, name in ipairs(args.replaces) do
    local earlier = load_reservation(name)
    if earlier then release(earlier) end
    has_room = has_room or earlier ~= nil
  end
  for _, ceiling in ipairs(has_room and {} or args.ceilings) do
    if taken(balances[ceiling[1]], ceiling[2]) > ceiling[3] then return {0, described(balances)} end
  end
  for index, name in ipairs(args.names) do
    local requests = index == 1 and args.requests or 0
    local record = string.format('%s %d %d %d %d', args.user, args.tokens, requests, now, now + args.submit_ms)
    redis.call('HSET', reservations_key(args.account), name, record)
    review_later(load_reservation(name))
  end
  for _, balance in ipairs(balances) do
    balance.open, balance.reserved = balance.open + #args.names, balance.reserved + #args.names * args.tokens
    add_use(balance, args.requests, 0, 0)
  end
  save_balances()
  return {1, #args.ceilings > 0 and described(balances) or {}}
end

-- `args.used` gives a reservation's name and its reply's prompt and completion tokens. `args.absent` names
-- those without a reply, which may still be on its way unless `args.is_certain`.
function actions.settle()
  for _, used in ipairs(args.used) do
    local reservation = load_reservation(used[1])
    for _, balance in ipairs(reservation and release(reservation) or {}) do add_use(balance, 0, used[2], used[3]) end
  end
  for _, name in ipairs(args.absent) do
    local reservation = load_reservation(name)
    if reservation and (args.is_certain or now > reservation.queued_by) then
      for _, balance in ipairs(release(reservation)) do
        if reservation.requests > 0 then take_back_request(balance, reservation.made) end
      end
    end
  end
  save_balances()
end

-- Returns up to `args.count` reservations that are due. Other gateways are not given them for a while.
function actions.take_due()
  local names = redis.call('ZRANGEBYSCORE', due, '-inf', now, 'LIMIT', 0, args.count)
  for _, name in ipairs(names) do
    local reservation = load_reservation(name)
    if reservation then review_later(reservation) else redis.call('ZREM', due, name) end
  end
  return names
end

function actions.list_open()
  return redis.call('HKEYS', reservations_key(args.account))
end

function actions.read()
  return described(balances_of(args.account, args.user))
end

return actions[args.action]()
