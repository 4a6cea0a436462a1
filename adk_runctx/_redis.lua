-- One operation of one call, on a chain of root budgets. Each root is a hash, whose fields
-- docs/formats.md lists. The reply has a row for each root, which starts with its status.
-- Lua's numbers are doubles, so counts stay decimal strings and only Redis adds them.
local op, id, stage = unpack(ARGV, 1, 3)
local ARGUMENTS_OF_A_ROOT = 9
local open = 'open:' .. id

local function reached(count, limit)
  count = count or '0'
  if limit == '' then return false end
  if #count ~= #limit then return #count > #limit end
  return count >= limit
end

local function add(root, field, amount)
  local answer = redis.pcall('HINCRBY', root.key, field, amount)
  if type(answer) == 'table' and answer.err then
    if not string.find(answer.err, 'overflow') then error(answer) end
    redis.call('HSET', root.key, field, '9223372036854775807')
  end
end

local function now()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function load(index)
  local root, first = {key = KEYS[index]}, 4 + (index - 1) * ARGUMENTS_OF_A_ROOT
  local seen_epoch, seen_revision, seen_expiry, held_limits
  root.limits, root.max_calls, root.max_tokens, root.ttl, seen_epoch, seen_revision, seen_expiry,
    root.tokens, root.verified = unpack(ARGV, first, first + ARGUMENTS_OF_A_ROOT - 1)
  root.format, held_limits, root.epoch, root.revision, root.expiry, root.started, root.charged,
    root.is_open = unpack(redis.call('HMGET', root.key,
      'format', 'limits', 'epoch', 'revision', 'expiry', 'started', 'charged', open))

  root.status = 'ok'
  if root.format and root.format ~= '1' then
    root.status, root.found = 'format', root.format
  elseif root.format and held_limits ~= root.limits then
    root.status, root.found = 'limits', held_limits
  elseif seen_epoch ~= ''
    and (root.epoch ~= seen_epoch or tonumber(root.revision) < tonumber(seen_revision))
    and (seen_expiry == '' or now() < tonumber(seen_expiry)) then
    -- The caller has seen more than is here, and not because the time to live ran out.
    root.status = 'lost'
  end
  return root
end

local function admit(root)
  if not root.format then
    root.epoch, root.expiry = id, root.ttl == '' and '' or string.format('%.0f', now() + root.ttl)
    redis.call('HSET', root.key,
      'format', '1', 'limits', root.limits, 'epoch', root.epoch, 'expiry', root.expiry)
  end
  redis.call('HSET', root.key, open, stage)
  add(root, 'started', '1')
  add(root, 'started:' .. stage, '1')
  root.revision = redis.call('HINCRBY', root.key, 'revision', 1)
  if not root.format and root.ttl ~= '' then redis.call('PEXPIREAT', root.key, root.expiry) end
end

local function close(root)
  redis.call('HDEL', root.key, open)
  if op == 'release' then
    add(root, 'started', '-1')
    add(root, 'started:' .. stage, '-1')
  else
    add(root, 'settled:' .. stage, '1')
    add(root, 'charged', root.tokens)
    add(root, 'charged:' .. stage, root.tokens)
    if root.verified == '0' then add(root, 'unverified:' .. stage, '1') end
  end
  root.revision = redis.call('HINCRBY', root.key, 'revision', 1)
end

local is_admission, all_agree, roots = op == 'admit' or op == 'overdraft', true, {}
for index = 1, #KEYS do
  local root = load(index)
  -- A call that is open already is a retry of an admission that went through.
  if is_admission and root.status == 'ok' and not root.is_open and (
    reached(root.started, root.max_calls)
    or (op == 'admit' and reached(root.charged, root.max_tokens))
  ) then
    root.status = 'refused'
  end
  all_agree = all_agree and root.status == 'ok'
  roots[index] = root
end

local reply = {}
for index, root in ipairs(roots) do
  if is_admission then
    if all_agree and not root.is_open then admit(root) end
  elseif op ~= 'usage' and root.status == 'ok' and root.is_open then
    close(root) -- Only an open call is released or charged, so a retry counts once.
  end
  local wants_fields = root.status == 'refused' or (op == 'usage' and root.status == 'ok')
  reply[index] = {root.status, root.found or '', root.epoch or '', root.revision or 0,
    root.expiry or '', wants_fields and redis.call('HGETALL', root.key) or {}}
end
return reply
