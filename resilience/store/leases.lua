-- Settles a worker's finished attempts, then admits its new ones.
--
-- A worker has a hash with one lease for each attempt in flight, and renews them all by being in
-- touch. Settling deletes the lease and ids below the worker's floor are never admitted, so a
-- repeat, or a request that arrives after its sender gave up on it, changes nothing.
--
-- ARGV: clock, worker, floor, term, seen, number of settlements, then (id, result, orphan) for each
-- settlement and (id, need, plan) for each admission.
--   term    the lease in ms; 0 when another process delivers what the worker left behind
--   seen    how many of its scripts the worker knows to have run. A store that counts fewer has lost
--           data, and does nothing until it is restored. -1 for a store that cannot forget.
--           With RESTORING, each admission is (id, '', orphan), and is taken up again unchecked
--   orphan  empty, or "grant need\nplan" for an attempt that this store may have no lease for
-- The reply: a verdict for each admission, any notices, the key and text of each ledger that was
-- read, where those begin, and the script's number.
--
-- A plan has a line for each gate. A gate is a table of functions:
--   parse(plan, at)                       the line that starts there, and where it ends
--   decode(text), save(line, state)       its counter, which is read once and written if `changed`
--   check(line, lease)                    nothing to pass; else reason, wait in ms, sooner, figures
--   take(line, lease)                     consumes; may give a number to keep, the memo
--   settle(line, lease, result, memo)     with the outcome ok, failed, neutral, void or expired
local worker, lowest, term, seen, settling = ARGV[2], ARGV[3] + 0, ARGV[4] + 0, ARGV[5] + 0, ARGV[6] * 3 + 6
local own = prefix .. 'w:' .. worker
local LONG, GRACE, WEEK = '34560000000', '3456000000', '604800000' -- 400, 40 and 7 days
local RESTORING, ORPHAN = -2, '^(%d+) (.-)\n(.*)'
local gates = { p = pause, c = breaker, r = rate, b = ledger }
local LEASE = '<sddddddddd'

-- A table that starts with nils has its room at once, which is quicker than growing it.
local plans, states = {}, {}

local function plan_of(text)
  local plan = plans[text]
  if plan then return plan end
  local keys, at, count = { prefix .. 'steered', nil, nil, nil, nil, nil, nil, nil }, 1, 0
  plan = { nil, nil, nil, nil, nil, nil, nil, nil }
  while at < #text do
    count = count + 1
    plan[count], at = gates[sub(text, at, at)].parse(text, at + 1)
    keys[count + 1], at = plan[count].key, at + 1
  end
  local stored = call('MGET', unpack(keys, 1, count + 1))
  steered = stored[1]
  for i = 1, count do
    local line = plan[i]
    line.state = states[line.key] or line.gate.decode(stored[i + 1])
    states[line.key] = line.state
    if steered and line.gate.steer then line.gate.steer(line) end
  end
  plans[text] = plan
  return plan
end

-- What an attempt asks for. With no output cap, the budgets first decide the output to grant.
local function new_lease(status, need, plan, grant)
  local usd, tokens, first, input, output, guess, cap, least, price, choices, nested = split('sssssssssss', need)
  local lease = {
    status = status, grant = (grant or cap) + 0, usd = usd + 0, tokens = tokens + 0,
    calls = first == '2' and 1 or 0, models = first == '0' and 0 or 1, input = input + 0,
    output = output + 0, guess = guess + 0, nested = nested == '1', probe = false,
  }
  if lease.grant == 0 then return lease end
  for _, line in ipairs(plan) do
    if line.gate == ledger then
      lease.grant = min(lease.grant, max(ledger.grant(line, lease, price + 0, choices + 0), least + 0))
    end
  end
  lease.usd, lease.tokens = lease.usd + lease.grant * price, lease.tokens + lease.grant * choices
  return lease
end

local function write_lease(lease, memos, plan_text)
  return pack(LEASE .. string.rep('d', #memos), lease.status, #memos, lease.grant, lease.usd, lease.tokens,
    lease.calls, lease.models, lease.input, lease.output, lease.guess, unpack(memos)) .. plan_text
end

local function read_lease(text)
  local status, count, grant, usd, tokens, calls, models, input, output, guess, at = split(LEASE, text)
  local memos = { split('<' .. string.rep('d', count), text, at) }
  at, memos[count + 1] = memos[count + 1], nil
  return {
    status = status, grant = grant, usd = usd, tokens = tokens, calls = calls, models = models,
    input = input, output = output, guess = guess,
  }, memos, sub(text, at)
end

local function settle(id, stored, result_text, orphan)
  local outcome, unsure, usd, input, output, cached, wait, reason = split('ssssssss', result_text)
  local result = {
    outcome = outcome, unsure = unsure == '1', usd = usd + 0, input = input + 0, output = output + 0,
    cached = cached, pause = wait, reason = reason,
  }
  local first_time = orphan ~= '' and call('SET', own .. ':' .. id, '1', 'NX', 'PX', WEEK)
  if stored then
    local lease, memos, plan_text = read_lease(stored)
    local plan = plan_of(plan_text)
    for i = 1, #plan do plan[i].gate.settle(plan[i], lease, result, memos[i]) end
  elseif first_time then
    local grant, need, plan_text = match(orphan, ORPHAN)
    local lease = new_lease('orphan', need, {}, grant)
    for _, line in ipairs(plan_of(plan_text)) do
      if line.gate == ledger then ledger.settle(line, lease, result) end
    end
  end
end

-- Gives the verdict, and the lease if all gates pass. Otherwise nothing is consumed.
local function admit(need, plan_text)
  local plan = plan_of(plan_text)
  local lease, refusal, worst = new_lease('live', need, plan), nil, -1
  for i = 1, #plan do
    local reason, wait, sooner, figures = plan[i].gate.check(plan[i], lease)
    -- The refusal that lasts longest is the one to report. A wait of -1 is not known.
    local rank = reason and (sooner and 0 or wait < 0 and math.huge or wait + 1)
    if reason and rank > worst then
      refusal, worst = format('no %d %s %d %d %s', i - 1, reason, wait, sooner and 1 or 0, figures), rank
    end
  end
  if refusal then return refusal end
  local memos = { nil, nil, nil, nil, nil, nil, nil, nil }
  for i = 1, #plan do
    local line = plan[i]
    memos[i] = line.gate.take and line.gate.take(line, lease) or 0
  end
  local verdict = lease.probe and 'probe ' or 'ok '
  return lease.grant == 0 and verdict .. '0' or verdict .. whole(lease.grant), write_lease(lease, memos, plan_text)
end

local ids, count = { 'worker', nil, nil }, #ARGV / 3 - 1
for i = 2, count do ids[i] = ARGV[i * 3 + 1] end
local stored = call('HMGET', own, unpack(ids, 1, count))
local known_floor, renewed, scripts = 0, 0, 0
if stored[1] then known_floor, renewed, scripts = split('<ddd', stored[1]) end
if scripts < seen then return 'forgotten' end
if seen >= 0 and term > 0 then scripts = scripts + 1 end
lowest = max(lowest, known_floor)

-- Now and then, and whenever a worker only gets in touch: renew its leases, and end those of the
-- workers that have not been. They may still settle them late, or come back and take them up.
local renewing = term > 0 and (now - renewed >= min(term / 10, 1000) or now < renewed or count == 1)
if renewing then
  local function each_lease(key, status, new_status, change)
    local fields = call('HGETALL', key)
    for i = 1, #fields, 2 do
      if fields[i] ~= 'worker' and sub(fields[i + 1], 1, #status) == status then
        local lease, memos, plan_text = read_lease(fields[i + 1])
        for j, line in ipairs(plan_of(plan_text)) do memos[j] = change(line, lease, memos[j]) or memos[j] end
        lease.status = new_status
        call('HSET', key, fields[i], write_lease(lease, memos, plan_text))
      end
    end
    return #fields > 2
  end
  local workers = prefix .. 'workers'
  call('ZADD', workers, whole(now + term), worker)
  call('PEXPIRE', workers, LONG)
  if stored[1] and now - renewed >= term then
    each_lease(own, 'ended', 'live', function(line, lease, memo)
      if line.gate == ledger then
        ledger.settle(line, lease, { outcome = 'void', usd = 0, input = 0, output = 0 }, memo)
        ledger.take(line, lease)
      elseif line.gate == rate and line.counts then
        line.state.live, line.state.changed = line.state.live + 1, line
      end
    end)
    stored = call('HMGET', own, unpack(ids, 1, count))
  end
  renewed = now
  for _, dead in ipairs(call('ZRANGEBYSCORE', workers, '0', whole(now), 'LIMIT', '0', '16')) do
    local key = prefix .. 'w:' .. dead
    local had_leases = each_lease(key, 'live', 'ended', function(line, lease, memo)
      return line.gate.settle(line, lease, { outcome = 'expired', unsure = true, pause = '0' }, memo)
    end)
    call('ZREM', workers, dead)
    call('PEXPIRE', key, had_leases and GRACE or WEEK)
  end
end

local written, settled = { 'worker', pack('<ddd', lowest, renewed, scripts), nil, nil }, { nil }
local reply = { nil, nil, nil, nil, nil, nil, nil, nil, nil, nil, nil, nil }
for i = 7, #ARGV, 3 do
  local id, lease = ARGV[i], stored[(i - 1) / 3]
  if i <= settling then
    settle(id, lease, ARGV[i + 1], ARGV[i + 2])
    if lease then settled[#settled + 1] = id end
  elseif seen == RESTORING then
    if not lease then
      local memos, grant, need, plan_text = {}, match(ARGV[i + 2], ORPHAN)
      lease = new_lease('live', need, {}, grant)
      for j, line in ipairs(plan_of(plan_text)) do
        memos[j] = line.gate ~= breaker and line.gate.take and line.gate.take(line, lease) or 0
      end
      written[#written + 1], written[#written + 2] = id, write_lease(lease, memos, plan_text)
    end
  elseif id + 0 < lowest then
    reply[#reply + 1] = 'stale'
  elseif lease then
    reply[#reply + 1] = 'ok ' .. whole(read_lease(lease).grant)
  else
    reply[#reply + 1], lease = admit(ARGV[i + 1], ARGV[i + 2])
    if lease then written[#written + 1], written[#written + 2] = id, lease end
  end
end

call('HSET', own, unpack(written))
for i = 1, #notices do reply[#reply + 1] = notices[i] end
local told = #reply
for key, state in pairs(states) do
  if state.changed then state.changed.gate.save(state.changed, state) end
  if state.text and seen >= 0 then reply[#reply + 1], reply[#reply + 2] = key, state.text end
end
if settled[1] then call('HDEL', own, unpack(settled)) end
if renewing or not stored[1] then call('PEXPIRE', own, renewing and LONG or WEEK) end
reply[#reply + 1], reply[#reply + 2] = told, scripts
return reply
