-- Budgets. A ledger is "spent held unconfirmed cleared zeroed limit", in nano-dollars, tokens or
-- calls. `cleared` is when an operator last released what was unconfirmed, and `zeroed` when one
-- last reset the spend too. `limit` is the last that a worker applied, for those without the code.
local ledger = {}
gates.b = ledger

local DAY = 86400000

function ledger.parse(line, options)
  local ends
  line.unit, line.enforcement, line.declared, line.start, ends, line.levels =
    match(options, '^(%a+) (%a) (%S+) (%d+) (%S+) (%S+)')
  line.limit, line.ends = tonumber(line.declared), tonumber(ends)
  local limit = hand_set(line)
  if limit then line.limit = tonumber(limit) end
  -- A worker that joins a run by its id alone has the ceiling that the others gave it.
  if line.start == '1' and not line.limit then line.limit = tonumber(sub(line.state.limit, 2)) end
end

function ledger.decode(text)
  local spent, held, unconfirmed, cleared, zeroed, limit =
    match(text or '0 0 0 0 0 -', '^(%d+) (%d+) (%d+) (%d+) (%d+) (%S+)')
  return {
    spent = spent + 0, held = held + 0, unconfirmed = unconfirmed + 0,
    cleared = cleared, zeroed = zeroed, limit = limit, listed = text and spent + 0, line = false,
  }
end

-- The scopes of a period are listed by spend, in 16 sets so that none is slow to expire.
function ledger.index(family, scope)
  return prefix .. 'i:' .. family .. ':' .. sub(redis.sha1hex(scope), 1, 1)
end

function ledger.save(line, state)
  local text = format('%d %d %d %s %s %s', max(state.spent, 0), max(state.held, 0),
    max(state.unconfirmed, 0), state.cleared, state.zeroed, state.limit)
  local life
  if line.start == '1' then -- a run's ledger, which is not listed
    return call('SET', line.key, text, 'PX', whole(30 * DAY))
  elseif line.ends and not state.listed then
    life = max(line.ends * 1000 - now, 0) + min((line.ends - line.start) * 1000, DAY)
    call('SET', line.key, text, 'PX', whole(life))
  else
    call('SET', line.key, text, 'KEEPTTL')
  end
  if line.scope ~= '-' and state.spent ~= state.listed then
    local index = ledger.index(line.family, line.scope)
    call('ZADD', index, whole(max(state.spent, 0)), line.scope)
    if life then call('PEXPIRE', index, whole(life + 1000 * tonumber(sub(index, -1), 16))) end
  end
end

local function hold_of(line, lease)
  local unit = line.unit
  if unit == 'usd' then return lease.usd + lease.grant * lease.price end
  if unit == 'tokens' then return lease.tokens + lease.grant * lease.choices end
  return (lease.first == '2' or (unit == 'models' and lease.first == '1')) and 1 or 0
end

local function cost_of(line, lease, result)
  if line.unit == 'usd' then return result.usd + 0 end
  if line.unit == 'tokens' then return result.input + result.output end
  return result.outcome == 'void' and 0 or hold_of(line, lease)
end

-- What is charged for an attempt whose worker has died.
local function guess_of(line, lease)
  local guess = (line.unit == 'usd' and lease.guess) or (line.unit == 'tokens' and lease.input) or 1
  return min(guess + 0, hold_of(line, lease))
end

local function announce_level(line, level)
  local state = line.state
  local told = format('%stold:%s:%s:%s:%s%d:%s', prefix, line.family, line.scope, state.zeroed,
    line.enforcement, line.limit, level)
  local life = line.ends and max(line.ends * 1000 - now, 0) + DAY or 400 * DAY
  if line.start == '1' or not call('SET', told, '1', 'NX', 'PX', whole(life)) then return end
  local kind = line.enforcement == 'h' and 'budget_hard_limit' or 'budget_soft_limit'
  local unit, period, only = match(line.family, '^b:(%a+):(%a+):[^:]*:([^:]*)')
  announce(level == '1' and kind or 'budget_warning', line.scope, format(
    'only=%s unit=%s period=%s enforcement=%s level=%s spent=%d unconfirmed=%d limit=%d resets_at=%d',
    only, unit, period, line.enforcement == 'h' and 'hard' or 'soft', level, state.spent,
    state.unconfirmed, line.limit, line.ends or 0))
end

local function spend(line, amount)
  local state = line.state
  if line.counts then
    state.spent = state.spent + amount
    changed(line)
  end
  if amount <= 0 or not line.limit then return end
  for level in gmatch(line.levels, '[^,]+') do
    if state.spent + 1e-4 < level * line.limit then return end
    announce_level(line, level)
  end
end

-- Lowers the output cap of a request that has none to what a quarter of the remainder buys.
function ledger.grant(line, lease)
  local state, usd = line.state, line.unit == 'usd'
  local each = (usd and lease.price or line.unit == 'tokens' and lease.choices or 0) + 0
  if line.enforcement ~= 'h' or not line.limit or each == 0 then return end
  local rest = line.limit - state.spent - state.held - state.unconfirmed
  local bought = floor((rest - (usd and lease.usd or lease.tokens)) / 4 / each)
  lease.grant = min(lease.grant, max(bought, lease.least + 0))
end

function ledger.check(line, lease)
  if line.ends and (now < line.start * 1000 or now >= line.ends * 1000) then
    return 'period', -1, false, whole(now)
  end
  if line.enforcement ~= 'h' or not line.limit then return end
  local state, hold = line.state, hold_of(line, lease)
  local used = state.spent + state.unconfirmed
  if hold == 0 or used + state.held + hold <= line.limit then return end
  local figures = format('%d %d %d %d %d', line.limit, state.spent, state.held, state.unconfirmed, hold)
  if used + hold <= line.limit then return 'held', -1, true, figures end
  -- One outsize call is no news about the budget.
  if used * 2 >= line.limit then announce_level(line, '1') end
  return 'spent', -1, false, figures
end

function ledger.take(line, lease)
  local state = line.state
  if line.hand_set ~= '-' or (line.start == '1' and line.declared ~= '-') then
    state.limit = line.enforcement .. line.declared
  end
  if line.counts then
    state.held = state.held + hold_of(line, lease)
    changed(line)
  end
end

function ledger.expire(line, lease)
  local state, hold, guess = line.state, hold_of(line, lease), guess_of(line, lease)
  if line.counts then
    state.held, state.unconfirmed = state.held - hold, state.unconfirmed + hold - guess
  end
  spend(line, guess)
  return state.cleared
end

function ledger.settle(line, lease, result, memo)
  local state, hold, cost = line.state, hold_of(line, lease), cost_of(line, lease, result)
  if line.counts then
    if lease.status == 'live' then
      state.held = state.held - hold
    elseif lease.status == 'ended' then
      -- Take back the guess and the rest, unless an operator has cleared them since.
      local guess = guess_of(line, lease)
      if memo == state.cleared then state.unconfirmed = max(state.unconfirmed - hold + guess, 0) end
      if memo + 0 >= state.zeroed + 0 then state.spent = max(state.spent - guess, 0) end
    end
    if result.unsure then state.unconfirmed = state.unconfirmed + max(hold - cost, 0) end
  end
  spend(line, cost)
end

-- An attempt that this store never admitted is charged all the same.
ledger.charge = ledger.settle
