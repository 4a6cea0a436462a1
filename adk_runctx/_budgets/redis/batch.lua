-- A batch of operations on root budgets, done in order and as one atomic step.
-- Each root is a hash, whose fields docs/formats.md lists. messages.py has the shapes of the JSON
-- that comes in and goes out, and defines "holder", "period" and "epoch". While a call is open, the
-- hash has the field open:ID and, under a hard limit, hold:ID with its reserved tokens. Under a soft
-- limit it gets a hold only once it is overdue.
-- Lua's numbers are doubles, so tokens are added by Redis alone.
local request = cjson.decode(ARGV[1])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

-- Format a whole number without an exponent.
local function digits(number) return string.format('%.0f', number) end
local now_text = digits(now)

-- Whether count >= limit. Both are decimal strings, which may be too large for a double.
local function reached(count, limit)
  if limit == 'None' then return false end
  if #count ~= #limit then return #count > #limit end
  return count >= limit
end

-- Roots. Each hash is read once into a table, which the batch's operations share.

local function parse_limits(root, limits)
  root.current = limits:gsub(' changed$', '')  -- A stored hash may have this mark.
  root.max_calls, root.max_tokens = limits:match('^max_model_calls=(%w+) max_total_tokens=(%w+)')
  root.is_hard = limits:find(' hard') ~= nil
end

local function read(key)
  return redis.pcall('HMGET', key, 'format', 'limits', 'first_limits', 'epoch', 'revision',
    'expiry', 'started', 'reserved', 'period', 'ttl', 'next_check')
end

-- Reset the counts and keep the limits. Limits that set_limits changed must survive the end of a
-- period, so Redis does not expire such a key, and this function does the reset instead.
local function start_next_period(key, stored)
  redis.call('DEL', key)
  redis.call('HSET', key, 'format', '1', 'limits', stored[2], 'first_limits', stored[3],
    'epoch', 'after ' .. stored[6], 'expiry', digits(now + stored[9]), 'period', stored[9])
  return read(key)
end

-- Whether the limits or the times in what `read` returned cannot be parsed.
local function is_damaged(stored)
  local limits = (stored[2] or ''):gsub('=None', '=0')
  local times = (stored[6] or '?') .. (stored[9] or '') .. (stored[10] or '')
  return not limits:find('^max_model_calls=%d+ max_total_tokens=%d+%f[%W]') or times:find('%D')
    or stored[9] and not (tonumber(stored[9]) and tonumber(stored[6]))
end

-- Read a root. Its format is false if the key does not exist. `stored` is in the order of `read`.
local function load(key)
  local root, stored = {key = key, counts = {}}, read(key)
  root.is_damaged = stored[1] == '1' and is_damaged(stored)
  if stored[1] == '1' and not root.is_damaged and stored[9] and now >= tonumber(stored[6]) then
    stored = start_next_period(key, stored)
  end
  root.format = stored.err and 'not a hash' or stored[1]
  if root.format == '1' then
    parse_limits(root, stored[2] or '')
    root.first, root.epoch, root.expiry = stored[3] or root.current, stored[4], stored[6]
    root.ttl, root.next_check = stored[9] or stored[10], tonumber(stored[11])
  end
  local function number(index) return root.format == '1' and tonumber(stored[index]) or 0 end
  root.revision, root.started, root.reserved = number(5), number(7), number(8)
  return root
end

-- Remove the key's expiry, and store the period's length for start_next_period.
local function persist_key(root, holder)
  local period = holder.ttl ~= 0 and holder.ttl or root.ttl
  if root.expiry == '' or not period then return end
  redis.call('HSETNX', root.key, 'period', digits(period))
  redis.call('PERSIST', root.key)
end

-- Store the ttl in the hash, where a lookup by name can read it. A stored hash may lack it, so the
-- first holder with a ttl adds it, and persists the key if its limits have been changed.
local function record_ttl(root, holder)
  if root.ttl or holder.ttl == 0 or holder.first == '' or (root.expiry or '') == '' then return end
  root.ttl = holder.ttl
  redis.call('HSET', root.key, 'ttl', digits(root.ttl))
  if root.current ~= root.first then persist_key(root, holder) end
end

local function create(root, holder, id)
  root.format, root.epoch, root.first = '1', id, holder.first
  root.expiry = holder.ttl == 0 and '' or digits(now + holder.ttl)
  parse_limits(root, holder.current)
  redis.call('HSET', root.key, 'format', '1', 'limits', root.current, 'first_limits', root.first,
    'epoch', root.epoch, 'expiry', root.expiry)
  if holder.ttl ~= 0 then redis.call('PEXPIREAT', root.key, root.expiry) end
  record_ttl(root, holder)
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

-- Count a write, and drop the cached report.
local function mark_changed(root)
  root.revision, root.report = root.revision + 1, nil
  count(root, 'revision', 1)
end

-- Add to a token count, which stops at the largest 64-bit integer.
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

-- Build the Report of messages.py. Stale holds do not count as in flight.
local function report(root)
  if not root.report then
    flush(root)
    local all, fields, in_flight = redis.call('HGETALL', root.key), {}, 0
    for index = 1, #all, 2 do
      local field, value = all[index], all[index + 1]
      if field:sub(1, 5) == 'hold:' then
        local tokens, since = value:match('^(%d+) %d+ (%d+)$')
        if tokens and now - since < request.stale_after then in_flight = in_flight + tokens end
      elseif field:sub(1, 5) ~= 'open:' then
        fields[field] = value
      end
    end
    root.report = {fields = fields, in_flight = digits(in_flight)}
  end
  return root.report
end

-- Holds. The value of hold:ID is "tokens in flight, tokens kept, time of the last change".

local function tokens_held(root, id)
  local hold = redis.call('HGET', root.key, 'hold:' .. id) or '0 0 0'
  local in_flight, kept = hold:match('^(%d+) (%d+)')
  return in_flight + kept
end

local function replace_hold(root, op, stays_open)
  local more = op.in_flight + op.kept - tokens_held(root, op.id)
  root.reserved = root.reserved + more
  count(root, 'reserved', more)
  if stays_open then
    redis.call('HSET', root.key, 'hold:' .. op.id, op.in_flight .. ' ' .. op.kept .. ' ' .. now_text)
  else
    redis.call('HDEL', root.key, 'hold:' .. op.id)
  end
end

-- Overdue calls, whose worker may have died. In a soft root the value of open:ID is "stage, estimate
-- of the request, time of admission". Finding them takes the whole hash, so it is done seldom.

local function schedule_check(root)
  if root.next_check then return end
  root.next_check = now + request.overdue_after
  redis.call('HSET', root.key, 'next_check', digits(root.next_check))
end

local function reserve_for_overdue_calls(root)
  if not root.next_check or now < root.next_check or root.is_damaged then return end
  root.next_check = nil
  redis.call('HDEL', root.key, 'next_check')
  local all = redis.call('HGETALL', root.key)
  for index = 1, #all, 2 do
    local id, tokens, since = all[index]:match('^open:(.*)'), all[index + 1]:match(' (%d+) (%d+)$')
    if id and tokens and now - since >= request.overdue_after then
      replace_hold(root, {id = id, in_flight = '0', kept = tokens}, true)
    elseif id and tokens then
      schedule_check(root)
    end
  end
end

local function lacks_room(root, more)
  return reached(charged(root), root.max_tokens)
    or charged(root) + root.reserved + more > tonumber(root.max_tokens)
end

-- Holders: the `RootBudget` objects, each with what it has seen of its root

local roots, holders = {}, request.holders
for index, key in ipairs(KEYS) do
  roots[index] = load(key)
  reserve_for_overdue_calls(roots[index])
end
for _, holder in ipairs(holders) do
  local root = roots[holder.key]
  holder.root = root
  -- Redis has lost data if the holder saw a later state than this one, and the period has not ended.
  holder.saw_data_loss = holder.epoch ~= ''
    and (root.epoch ~= holder.epoch or root.revision < holder.revision)
    and (holder.expiry == '' or now < tonumber(holder.expiry))
end

-- Return the status and the stored value that keep this holder from being used, or nothing.
local function problem_of(holder)
  local root = holder.root
  if root.format and root.format ~= '1' then return 'format', root.format end
  if root.is_damaged then return 'damaged', '' end
  if root.format and holder.epoch ~= root.epoch and holder.first ~= ''
    and holder.first ~= root.first and holder.current ~= root.current then
    return 'limits', root.current
  end
  if holder.saw_data_loss then return 'lost', '' end
end

-- Operations. Each returns nothing if all went well. One that is sent twice counts once.

local function is_open(root, op) return redis.call('HEXISTS', root.key, 'open:' .. op.id) == 1 end

-- Whether the root has no room for a new call. An overdraft ignores a soft token limit.
local function refuses(root, op)
  if root.max_calls ~= 'None' and root.started >= tonumber(root.max_calls) then return true end
  if root.is_hard then return lacks_room(root, tonumber(op.in_flight)) end
  if op.kind ~= 'admit' or root.max_tokens == 'None' then return false end
  return reached(charged(root), root.max_tokens) or root.reserved > 0 and lacks_room(root, 1)
end

local function refusal(position, root)
  return {status = 'refused', position = position - 1, report = report(root)}
end

-- Count a call as started. Return false if it already was.
local function open(holder, op)
  local root = holder.root
  if not root.format then create(root, holder, op.id) end
  local value = op.stage
  if not root.is_hard and op.estimate ~= '0' then
    value = value .. ' ' .. op.estimate .. ' ' .. now_text
    schedule_check(root)
  end
  if redis.call('HSETNX', root.key, 'open:' .. op.id, value) == 0 then return false end
  root.started = root.started + 1
  count(root, 'started', 1)
  count(root, 'started:' .. op.stage, 1)
  return true
end

local operations = {}

function operations.admit(op, chain)
  for position, holder in ipairs(chain) do
    local root = holder.root
    if not root.format then parse_limits(root, holder.current) end
    if refuses(root, op) and not is_open(root, op) then return refusal(position, root) end
  end
  for _, holder in ipairs(chain) do
    if open(holder, op) then
      if holder.root.is_hard then replace_hold(holder.root, op, true) end
      mark_changed(holder.root)
    end
  end
end

operations.overdraft = operations.admit

-- Replace a call's hold in each hard root. If the period has ended since the call was admitted, the
-- call is no longer open, so it must be admitted to the new period to send another request.
function operations.resize(op, chain)
  local hard = {}
  for position, holder in ipairs(chain) do
    local root = holder.root
    if not root.format then parse_limits(root, holder.current) end
    if root.is_hard and (is_open(root, op) or op.in_flight ~= '0') then
      local more = op.in_flight + op.kept - tokens_held(root, op.id)
      if more > 0 and lacks_room(root, more) or not is_open(root, op) and refuses(root, op) then
        return refusal(position, root)
      end
      table.insert(hard, holder)
    end
  end
  for _, holder in ipairs(hard) do
    open(holder, op)
    replace_hold(holder.root, op, true)
    mark_changed(holder.root)
  end
end

-- Charge a call or, if the operation has no charges, take back its admission.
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
      local kept = root.is_hard and op.kept or charge and charge[3] or '0'
      if root.is_hard or root.reserved > 0 or kept ~= '0' then
        replace_hold(root, {id = op.id, in_flight = '0', kept = kept}, false)
      end
      mark_changed(root)
    end
  end
end

function operations.make(op, chain)
  local root = chain[1].root
  if root.format then return end
  create(root, chain[1], op.id)
  mark_changed(root)
end

function operations.set_limits(op, chain)
  local root = chain[1].root
  if not root.format then create(root, chain[1], op.id) end
  parse_limits(root, 'max_model_calls=' .. (op.limits.max_calls or root.max_calls)
    .. ' max_total_tokens=' .. (op.limits.max_tokens or root.max_tokens)
    .. (root.is_hard and ' hard' or ''))
  redis.call('HSET', root.key, 'limits', root.current, 'first_limits', root.first)
  persist_key(root, chain[1])
  mark_changed(root)
end

function operations.usage(op, chain)
  return {status = 'ok', position = 0, report = report(chain[1].root)}
end

local function perform(op)
  local chain = {}
  for position, index in ipairs(op.holders) do
    chain[position] = holders[index]
    -- A paid call is charged wherever it is still open, whatever else is wrong.
    if op.kind ~= 'close' then
      local status, found = problem_of(holders[index])
      if status then return {status = status, position = position - 1, found = found} end
      record_ttl(holders[index].root, holders[index])
    end
  end
  return operations[op.kind](op, chain)
end

local answers, states = {}, {}
for index, op in ipairs(request.operations) do answers[index] = perform(op) or cjson.null end
for _, root in ipairs(roots) do flush(root) end
for index, holder in ipairs(holders) do
  local root = holder.root
  states[index] = problem_of(holder) and cjson.null or {
    epoch = root.epoch or '', revision = root.revision, expiry = root.expiry or '',
    first = root.first or holder.first, current = root.epoch and root.current or holder.current,
  }
end
return cjson.encode({now = now, answers = answers, states = states})
