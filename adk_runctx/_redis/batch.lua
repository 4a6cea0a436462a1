-- A batch of operations on root budgets, done in order and as one atomic step.
-- Each root is a hash, whose fields docs/formats.md lists. messages.py has the shapes of the JSON
-- that comes in and goes out. Lua's numbers are doubles, so tokens are added by Redis alone.
local request = cjson.decode(ARGV[1])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function digits(number) return string.format('%.0f', number) end

local function reached(count, limit)
  if limit == 'None' then return false end
  if #count ~= #limit then return #count > #limit end
  return count >= limit
end

-- The roots

local function take_limits(root, limits)
  root.limits = limits
  root.current = limits:gsub(' changed$', '')
  root.max_calls, root.max_tokens = limits:match('^max_model_calls=(%w+) max_total_tokens=(%w+)')
  root.is_hard = limits:find(' hard') ~= nil
end

local function read(key)
  return redis.pcall('HMGET', key, 'format', 'limits', 'first_limits', 'epoch', 'revision',
    'expiry', 'started', 'reserved', 'period', 'ttl')
end

-- Changed limits must outlast a period, so Redis does not expire such a key. We empty it here.
local function start_the_next_period(key, held)
  redis.call('DEL', key)
  redis.call('HSET', key, 'format', '1', 'limits', held[2], 'first_limits', held[3],
    'epoch', 'after ' .. held[6], 'expiry', digits(now + held[9]), 'period', held[9])
  return read(key)
end

local function load(key)
  local root, held = {key = key, counts = {}}, read(key)
  if held[1] == '1' and held[9] and now >= tonumber(held[6]) then
    held = start_the_next_period(key, held)
  end
  root.format = held.err and 'not a hash' or held[1]
  if root.format == '1' then
    take_limits(root, held[2])
    root.first, root.epoch, root.expiry = held[3] or root.current, held[4], held[6]
    root.ttl = held[9] or held[10]
  end
  local function number(place) return root.format == '1' and tonumber(held[place]) or 0 end
  root.revision, root.started, root.reserved = number(5), number(7), number(8)
  return root
end

local function outlast_the_period(root, holder)
  if root.expiry == '' or not (holder.knows_ttl or root.ttl) then return end
  local period = holder.ttl ~= 0 and holder.ttl or root.ttl or math.max(root.expiry - now, 1)
  redis.call('HSETNX', root.key, 'period', digits(period))
  redis.call('PERSIST', root.key)
end

-- A holder that knows only the name reads the ttl here. An older release did not write it down, so
-- the first holder that has one does, and makes limits last that were changed in the meantime.
local function record_the_ttl(root, holder)
  if root.ttl or holder.ttl == 0 or holder.first == '' or (root.expiry or '') == '' then return end
  root.ttl = holder.ttl
  redis.call('HSET', root.key, 'ttl', digits(root.ttl))
  if root.limits ~= root.current then outlast_the_period(root, holder) end
end

local function create(root, holder, id)
  root.format, root.epoch, root.first = '1', id, holder.first
  root.expiry = holder.ttl == 0 and '' or digits(now + holder.ttl)
  take_limits(root, holder.current .. (holder.current == holder.first and '' or ' changed'))
  redis.call('HSET', root.key, 'format', '1', 'limits', root.limits, 'first_limits', root.first,
    'epoch', root.epoch, 'expiry', root.expiry)
  if holder.ttl ~= 0 then redis.call('PEXPIREAT', root.key, root.expiry) end
  record_the_ttl(root, holder)
end

-- Small counts are added up here, and written once for the whole batch.
local function count(root, field, amount)
  root.counts[field] = (root.counts[field] or 0) + amount
end

local function flush(root)
  for field, amount in pairs(root.counts) do
    redis.call('HINCRBY', root.key, field, digits(amount))
  end
  root.counts = {}
end

local function changed(root)
  root.revision, root.report = root.revision + 1, nil
  count(root, 'revision', 1)
end

local function add_tokens(root, field, amount)
  local answer = redis.pcall('HINCRBY', root.key, field, amount)
  if type(answer) == 'table' and answer.err then
    if not string.find(answer.err, 'overflow') then error(answer) end
    redis.call('HSET', root.key, field, '9223372036854775807')
  end
  root.charged = nil
end

local function charged(root)
  root.charged = root.charged or redis.call('HGET', root.key, 'charged') or '0'
  return root.charged
end

local function report(root)
  if not root.report then
    flush(root)
    local all, fields, in_flight = redis.call('HGETALL', root.key), {}, 0
    for place = 1, #all, 2 do
      local field, value = all[place], all[place + 1]
      if field:sub(1, 5) == 'hold:' then
        local tokens, since = value:match('^(%d+) %d+ (%d+)$')
        if now - since < request.stale_after then in_flight = in_flight + tokens end
      elseif field:sub(1, 5) ~= 'open:' then
        fields[field] = value
      end
    end
    root.report = {fields = fields, in_flight = digits(in_flight)}
  end
  return root.report
end

-- Holds

local function held_by(root, id)
  local hold = redis.call('HGET', root.key, 'hold:' .. id) or '0 0 0'
  local in_flight, kept = hold:match('^(%d+) (%d+)')
  return in_flight + kept
end

local function replace_hold(root, op, stays_open)
  local more = op.in_flight + op.kept - held_by(root, op.id)
  root.reserved = root.reserved + more
  count(root, 'reserved', more)
  if stays_open then
    redis.call('HSET', root.key, 'hold:' .. op.id, op.in_flight .. ' ' .. op.kept .. ' ' .. digits(now))
  else
    redis.call('HDEL', root.key, 'hold:' .. op.id)
  end
end

local function lacks_room(root, more)
  return reached(charged(root), root.max_tokens)
    or charged(root) + root.reserved + more > tonumber(root.max_tokens)
end

-- Holders: the `RootBudget` objects, each with what it has seen of its root

local roots, holders = {}, request.holders
for place, key in ipairs(KEYS) do roots[place] = load(key) end
for _, holder in ipairs(holders) do
  local root = roots[holder.key]
  holder.root = root
  -- It has seen more than is here, and not because the time to live ran out.
  holder.has_lost = holder.epoch ~= ''
    and (root.epoch ~= holder.epoch or root.revision < holder.revision)
    and (holder.expiry == '' or now < tonumber(holder.expiry))
end

local function problem_of(holder)
  local root = holder.root
  if root.format and root.format ~= '1' then return 'format', root.format end
  if root.format and holder.epoch ~= root.epoch and holder.first ~= ''
    and holder.first ~= root.first and holder.current ~= root.current then
    return 'limits', root.current
  end
  if holder.has_lost then return 'lost', '' end
  if not root.format and not holder.knows_ttl then return 'expired', '' end
end

-- Operations. Each returns nothing if all went well. One that is sent twice counts once.

local function is_open(root, op) return redis.call('HEXISTS', root.key, 'open:' .. op.id) == 1 end

local function refuses(root, op)
  if root.max_calls ~= 'None' and root.started >= tonumber(root.max_calls) then return true end
  if root.is_hard then return lacks_room(root, tonumber(op.in_flight)) end
  return op.kind == 'admit' and reached(charged(root), root.max_tokens)
end

local function refusal(position, root)
  return {status = 'refused', position = position - 1, report = report(root)}
end

local function open(holder, op)
  local root = holder.root
  if not root.format then create(root, holder, op.id) end
  if redis.call('HSETNX', root.key, 'open:' .. op.id, op.stage) == 0 then return false end
  root.started = root.started + 1
  count(root, 'started', 1)
  count(root, 'started:' .. op.stage, 1)
  return true
end

local operations = {}

function operations.admit(op, chain)
  for position, holder in ipairs(chain) do
    local root = holder.root
    if not root.format then take_limits(root, holder.current) end
    if refuses(root, op) and not is_open(root, op) then return refusal(position, root) end
  end
  for _, holder in ipairs(chain) do
    if open(holder, op) then
      if holder.root.is_hard then replace_hold(holder.root, op, true) end
      changed(holder.root)
    end
  end
end

operations.overdraft = operations.admit

-- A call whose period has ended is open no more. To send another request, it joins the new one.
function operations.resize(op, chain)
  local hard = {}
  for position, holder in ipairs(chain) do
    local root = holder.root
    if not root.format then take_limits(root, holder.current) end
    if root.is_hard and (is_open(root, op) or op.in_flight ~= '0') then
      local more = op.in_flight + op.kept - held_by(root, op.id)
      if more > 0 and lacks_room(root, more) or not is_open(root, op) and refuses(root, op) then
        return refusal(position, root)
      end
      table.insert(hard, holder)
    end
  end
  for _, holder in ipairs(hard) do
    open(holder, op)
    replace_hold(holder.root, op, true)
    changed(holder.root)
  end
end

function operations.close(op, chain)
  for position, holder in ipairs(chain) do
    local root, charge = holder.root, op.charges[position]
    if root.format == '1' and redis.call('HDEL', root.key, 'open:' .. op.id) == 1 then
      if charge then
        count(root, 'settled:' .. op.stage, 1)
        add_tokens(root, 'charged', charge[1])
        add_tokens(root, 'charged:' .. op.stage, charge[1])
        if not charge[2] then count(root, 'unverified:' .. op.stage, 1) end
      else
        root.started = root.started - 1
        count(root, 'started', -1)
        count(root, 'started:' .. op.stage, -1)
      end
      if root.is_hard then replace_hold(root, op, false) end
      changed(root)
    end
  end
end

function operations.make(op, chain)
  local root = chain[1].root
  if root.format then return end
  create(root, chain[1], op.id)
  changed(root)
end

function operations.set_limits(op, chain)
  local root = chain[1].root
  if not root.format then create(root, chain[1], op.id) end
  take_limits(root, 'max_model_calls=' .. (op.limits.max_calls or root.max_calls)
    .. ' max_total_tokens=' .. (op.limits.max_tokens or root.max_tokens)
    .. (root.is_hard and ' hard' or '') .. ' changed')
  redis.call('HSET', root.key, 'limits', root.limits, 'first_limits', root.first)
  outlast_the_period(root, chain[1])
  changed(root)
end

function operations.usage(op, chain)
  return {status = 'ok', position = 0, report = report(chain[1].root)}
end

local function perform(op)
  local chain = {}
  for position, place in ipairs(op.holders) do
    chain[position] = holders[place]
    -- A paid call is charged wherever it is still open, whatever else is wrong.
    if op.kind ~= 'close' then
      local status, found = problem_of(holders[place])
      if status then return {status = status, position = position - 1, found = found} end
      record_the_ttl(holders[place].root, holders[place])
    end
  end
  return operations[op.kind](op, chain)
end

local answers, states = {}, {}
for place, op in ipairs(request.operations) do answers[place] = perform(op) or cjson.null end
for _, root in ipairs(roots) do flush(root) end
for place, holder in ipairs(holders) do
  local root = holder.root
  states[place] = problem_of(holder) and cjson.null or {
    epoch = root.epoch or '', revision = root.revision, expiry = root.expiry or '',
    first = root.first or holder.first, current = root.epoch and root.current or holder.current,
  }
end
return cjson.encode({now = now, answers = answers, states = states})
