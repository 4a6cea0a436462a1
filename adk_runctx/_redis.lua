-- One operation on a root budget, which is one hash. docs/formats.md lists its fields.
-- Lua's numbers are doubles, so counts stay decimal strings and only Redis adds them.
local key = KEYS[1]
local op, limits, max_calls, max_tokens, ttl, seen_epoch, seen_revision, seen_expiry,
  id, stage, tokens, verified = unpack(ARGV)
local open = 'open:' .. id

local function reached(count, limit)
  count = count or '0'
  if limit == '' then return false end
  if #count ~= #limit then return #count > #limit end
  return count >= limit
end

local function add(field, amount)
  local answer = redis.pcall('HINCRBY', key, field, amount)
  if type(answer) == 'table' and answer.err then
    if not string.find(answer.err, 'overflow') then error(answer) end
    redis.call('HSET', key, field, '9223372036854775807')
  end
end

local function now()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local format, held_limits, epoch, revision, expiry, started, charged = unpack(redis.call(
  'HMGET', key, 'format', 'limits', 'epoch', 'revision', 'expiry', 'started', 'charged'))

if format and format ~= '1' then return {'format', format} end
if format and held_limits ~= limits then return {'limits', held_limits} end

-- The caller has seen more than is here, and not because the time to live ran out.
if seen_epoch ~= '' and (epoch ~= seen_epoch or tonumber(revision) < tonumber(seen_revision))
  and (seen_expiry == '' or now() < tonumber(seen_expiry)) then
  return {'lost'}
end

local status = 'ok'
if op == 'admit' or op == 'overdraft' then
  if redis.call('HEXISTS', key, open) == 1 then
    -- a retry of an admission that went through
  elseif reached(started, max_calls) or (op == 'admit' and reached(charged, max_tokens)) then
    status = 'refused'
  else
    if not format then
      epoch, expiry = id, ''
      if ttl ~= '' then expiry = string.format('%.0f', now() + ttl) end
      redis.call('HSET', key, 'format', '1', 'limits', limits, 'epoch', epoch, 'expiry', expiry)
    end
    redis.call('HSET', key, open, stage)
    add('started', '1')
    add('started:' .. stage, '1')
    revision = redis.call('HINCRBY', key, 'revision', 1)
    if not format and ttl ~= '' then redis.call('PEXPIREAT', key, expiry) end
  end
elseif op ~= 'usage' and redis.call('HDEL', key, open) == 1 then
  -- Only an open call is released or charged, so a retry counts once.
  if op == 'release' then
    add('started', '-1')
    add('started:' .. stage, '-1')
  else
    add('settled:' .. stage, '1')
    add('charged', tokens)
    add('charged:' .. stage, tokens)
    if verified == '0' then add('unverified:' .. stage, '1') end
  end
  revision = redis.call('HINCRBY', key, 'revision', 1)
end

local fields = (op == 'usage' or status == 'refused') and redis.call('HGETALL', key) or {}
return {status, epoch or '', revision or 0, expiry or '', fields}
