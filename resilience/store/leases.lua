-- Settles a worker's finished attempts, then admits its new ones.
--
-- A worker has a hash with one lease for each attempt in flight, and renews them all by being in
-- touch. A lease is "status grant memos need\nplan"; a plan is one line for each gate. Settling
-- deletes the lease and ids below the worker's floor are never admitted, so a repeat, or a request
-- that arrives after its sender gave up on it, changes nothing.
--
-- ARGV: clock, worker, floor, lease in ms, number of settlements, then (id, result, orphan) for
-- each settlement and (id, need, plan) for each admission. `orphan` is empty, or the "need\nplan"
-- of an attempt that this store may never have admitted.
local worker, lowest, term, settling = ARGV[2], ARGV[3] + 0, ARGV[4] + 0, ARGV[5] * 3 + 5
local workers, own = prefix .. 'workers', prefix .. 'w:' .. worker
local LONG, GRACE = '34560000000', '3456000000' -- 400 days; 40 days
local concat = table.concat

local plans, states = {}, {}

local function plan_of(text)
  local plan = plans[text]
  if plan then return plan end
  plan = {}
  local keys = { prefix .. 'steered' }
  for kind, counts, family, scope, name, options in gmatch(text, '(%a)(%d) ([^ ]+) ([^ ]+) ([^ ]+) ([^\n]*)') do
    local key = prefix .. family .. ':' .. scope
    keys[#keys + 1] = key
    plan[#plan + 1] = {
      gate = gates[kind], counts = counts == '1', family = family, scope = scope, key = key,
      hand_set = name, options = options, state = false, limit = false,
    }
  end
  local stored = call('MGET', unpack(keys))
  steered = stored[1]
  for i = 1, #plan do
    local line = plan[i]
    line.state = states[line.key] or line.gate.decode(stored[i + 1])
    states[line.key] = line.state
    line.gate.parse(line, line.options)
  end
  plans[text] = plan
  return plan
end

local function lease_of(status, grant, need)
  local usd, tokens, first, input, output, guess, cap, least, price, choices, nested =
    match(need, '^(%d+) (%d+) (%d) (%d+) (%d+) (%d+) (%d+) (%d+) (%d+) (%d+) (%d)')
  return {
    status = status, grant = (grant or cap) + 0, usd = usd, tokens = tokens, first = first,
    input = input + 0, output = output + 0, guess = guess, least = least, price = price,
    choices = choices, nested = nested == '1', probe = false,
  }
end

-- Gives a stored lease, its plan, an iterator over its gates' memos, and its "need\nplan".
local function read_lease(text)
  local status, grant, memos, need_at, need, plan_at = match(text, '^(%a+) (%d+) ([^ ]*) ()([^\n]*)\n()')
  return lease_of(status, grant, need), plan_of(sub(text, plan_at)), gmatch(memos, '[^,]+'), need_at
end

-- Ends the leases of a worker that has not been in touch. It may still settle them late.
local function reap(dead)
  local key = prefix .. 'w:' .. dead
  local fields = call('HGETALL', key)
  for i = 1, #fields, 2 do
    local id, text = fields[i], fields[i + 1]
    if id == 'worker' then
      call('HSET', key, id, match(text, '^%d+') .. ' 0')
    elseif sub(text, 1, 4) == 'live' then
      local lease, plan, next_memo, need_at = read_lease(text)
      local memos = {}
      for j, line in ipairs(plan) do
        local memo = next_memo()
        memos[j] = line.gate.expire(line, lease, memo) or memo
      end
      call('HSET', key, id, format('ended %d %s ', lease.grant, concat(memos, ',')) .. sub(text, need_at))
    end
  end
  call('ZREM', workers, dead)
  call('PEXPIRE', key, #fields > 2 and GRACE or '3600000')
end

local function settle(id, stored, result_text, orphan)
  local outcome, unsure, usd, input, output, cached, pause, reason =
    match(result_text, '^(%a+) (%d) (%d+) (%d+) (%d+) (%d+) (%d+) (%S+)')
  local result = {
    outcome = outcome, unsure = unsure == '1', usd = usd, input = input + 0, output = output + 0,
    cached = cached, pause = pause, reason = reason,
  }
  local first_time = orphan ~= '' and call('SET', own .. ':' .. id, '1', 'NX', 'PX', GRACE)
  if stored then
    local lease, plan, next_memo = read_lease(stored)
    for i = 1, #plan do plan[i].gate.settle(plan[i], lease, result, next_memo()) end
  elseif first_time then
    local lease, plan = read_lease('orphan ' .. orphan)
    for _, line in ipairs(plan) do
      if line.gate.charge then line.gate.charge(line, lease, result) end
    end
  end
end

-- Gives the verdict, and the lease if all gates pass. Otherwise nothing is consumed.
local function admit(need, plan_text)
  local lease, plan = lease_of('live', nil, need), plan_of(plan_text)
  if lease.grant > 0 then
    for _, line in ipairs(plan) do
      if line.gate.grant then line.gate.grant(line, lease) end
    end
  end
  local refusal, worst = nil, -1
  for i = 1, #plan do
    local reason, wait, sooner, figures = plan[i].gate.check(plan[i], lease)
    -- The refusal that lasts longest is the one to report. A wait of -1 is not known.
    local rank = reason and (sooner and 0 or wait < 0 and math.huge or wait + 1)
    if reason and rank > worst then
      refusal, worst = format('no %d %s %d %d %s', i - 1, reason, wait, sooner and 1 or 0, figures), rank
    end
  end
  if refusal then return refusal end
  local memos = {}
  for i = 1, #plan do memos[i] = plan[i].gate.take(plan[i], lease) or '0' end
  local grant = whole(lease.grant)
  return (lease.probe and 'probe ' or 'ok ') .. grant,
    'live ' .. grant .. ' ' .. concat(memos, ',') .. ' ' .. need .. '\n' .. plan_text
end

local ids = { 'worker' }
for i = 6, #ARGV, 3 do ids[#ids + 1] = ARGV[i] end
local stored = call('HMGET', own, unpack(ids))
local known_floor, renewed = match(stored[1] or '0 0', '^(%d+) (%d+)')
local moment = whole(now)
lowest = max(lowest, known_floor + 0)

local renewing = now - renewed >= min(term / 10, 1000) or now < renewed + 0
if renewing then
  renewed = moment
  call('ZADD', workers, whole(now + term), worker)
  call('PEXPIRE', workers, LONG)
end
for _, dead in ipairs(call('ZRANGEBYSCORE', workers, '0', moment, 'LIMIT', '0', '8')) do reap(dead) end

local verdicts, written, settled = {}, { 'worker', whole(lowest) .. ' ' .. renewed }, {}
for i = 6, #ARGV, 3 do
  local id, lease = ARGV[i], stored[i / 3]
  if i <= settling then
    if not settled[id] then settle(id, lease, ARGV[i + 1], ARGV[i + 2]) end
    if lease then settled[id], settled[#settled + 1] = true, id end
  elseif id + 0 < lowest then
    verdicts[#verdicts + 1] = 'stale'
  elseif lease then
    verdicts[#verdicts + 1] = 'ok ' .. match(lease, '%d+')
  else
    verdicts[#verdicts + 1], lease = admit(ARGV[i + 1], ARGV[i + 2])
    if lease then written[#written + 1], written[#written + 2] = id, lease end
  end
end

call('HSET', own, unpack(written))
if settled[1] then call('HDEL', own, unpack(settled)) end
if renewing then call('PEXPIRE', own, LONG) end
for i = 1, #unsaved do unsaved[i].gate.save(unsaved[i], unsaved[i].state) end
for i = 1, #notices do verdicts[#verdicts + 1] = notices[i] end
return verdicts
