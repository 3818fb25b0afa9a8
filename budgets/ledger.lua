-- Budgets. A ledger counts nano-dollars, tokens or calls, as `spent`, `held` and `unconfirmed`.
--   cleared  when an operator last released what was unconfirmed
--   zeroed   when one last reset the spend too
--   born     when it was made, then "-" and when it was last found stale, if ever
--   terms    the last limit that a worker applied, as "h500" or "s500", for those without the code
--   index    the sorted set that lists the ledger among its period's scopes, by spend; there are 16
--            of them, so that none is slow to expire
--   text     all of it as stored, which workers remember in case the store forgets
-- A line whose period starts at 1 is a run's.
local ledger
local LEDGER, DAY = '<dddddsss', 86400000

local function announce_level(line, level)
  local state, hard = line.state, sub(line.terms, 1, 1) == 'h'
  local told = format('%s:told:%d:%s%d:%s', line.key, state.zeroed, hard and 'h' or 's', line.limit, level)
  local life = line.ends > 0 and max(line.ends * 1000 - now, 0) + DAY or 400 * DAY
  if line.start == 1 or not call('SET', told, '1', 'NX', 'PX', whole(life)) then return end
  local unit, period, only = match(line.key, '^b:(%a+):(%a+):[^:]*:([^:]*)', #prefix + 1)
  announce(level ~= '1' and 'budget_warning' or hard and 'budget_hard_limit' or 'budget_soft_limit', line.scope, format(
    'only=%s unit=%s period=%s enforcement=%s level=%s spent=%d unconfirmed=%d limit=%d resets_at=%d',
    only, unit, period, hard and 'hard' or 'soft', level, state.spent, state.unconfirmed, line.limit, line.ends))
end

ledger = {
  parse = function(plan, at)
    local counts, key, scope, name, unit, hard, limit, terms, start, ends, lowest, levels, ends_at =
      split('ssssssssssss', plan, at)
    return {
      gate = ledger, counts = counts == '1', key = prefix .. key, scope = scope, hand_set = name, unit = unit,
      hard = hard == 'h', limit = limit ~= '-' and limit + 0, terms = terms, start = start + 0, ends = ends + 0,
      lowest = lowest, levels = levels, state = false,
    }, ends_at
  end,

  steer = function(line)
    local limit = hand_set(line)
    if limit then line.limit = limit + 0 end
  end,

  decode = function(text)
    local spent, held, unconfirmed, cleared, zeroed, born, terms, index = 0, 0, 0, 0, 0, text or whole(now), '-', ''
    if text then spent, held, unconfirmed, cleared, zeroed, born, terms, index = split(LEDGER, text) end
    return {
      spent = spent, held = held, unconfirmed = unconfirmed, cleared = cleared, zeroed = zeroed, born = born,
      terms = terms, index = index, listed = text and spent, text = text, changed = false,
    }
  end,

  save = function(line, state)
    local new = not state.text
    if new and line.scope ~= '-' then state.index = sub(redis.sha1hex(line.scope), 1, 1) end
    local text = pack(LEDGER, state.spent, state.held > 0 and state.held or 0, state.unconfirmed, state.cleared,
      state.zeroed, state.born, state.terms, state.index)
    state.text = text
    local life = line.start == 1 and 30 * DAY
      or new and line.ends > 0 and max(line.ends * 1000 - now, 0) + min((line.ends - line.start) * 1000, DAY)
    if life then call('SET', line.key, text, 'PX', whole(life)) else call('SET', line.key, text, 'KEEPTTL') end
    if state.index ~= '' and state.spent ~= state.listed then
      local index = sub(line.key, 1, -#line.scope - 1) .. state.index
      call('ZADD', index, whole(state.spent), line.scope)
      if life then call('PEXPIRE', index, whole(life + 1000 * tonumber(state.index, 16))) end
    end
  end,

  -- The output tokens that a quarter of the remainder buys, once the input is paid for.
  grant = function(line, lease, price, choices)
    local each = line.unit == 'usd' and price or line.unit == 'tokens' and choices or 0
    local state, limit = line.state, line.limit or line.start == 1 and tonumber(sub(line.state.terms, 2))
    if not (line.hard and limit) or each == 0 then return math.huge end
    return floor((limit - state.spent - state.held - state.unconfirmed - lease[line.unit]) / 4 / each)
  end,

  check = function(line, lease)
    if line.ends > 0 and (now < line.start * 1000 or now >= line.ends * 1000) then
      return 'period', -1, false, whole(now)
    end
    -- A worker that joins a run by its id alone has the ceiling that the others gave it.
    local state, limit = line.state, line.limit or line.start == 1 and tonumber(sub(line.state.terms, 2))
    local hold, used = lease[line.unit], state.spent + state.unconfirmed
    if not (line.hard and limit) or hold == 0 or used + state.held + hold <= limit then return end
    local figures = format('%d %d %d %d %d', limit, state.spent, state.held, state.unconfirmed, hold)
    if used + hold <= limit then return 'held', -1, true, figures end
    -- One outsize call is no news about the budget.
    if line.limit and used * 2 >= limit then announce_level(line, '1') end
    return 'spent', -1, false, figures
  end,

  take = function(line, lease)
    local state = line.state
    if line.hand_set ~= '-' or (line.start == 1 and line.limit) then state.terms = line.terms end
    if line.counts then state.held, state.changed = state.held + lease[line.unit], line end
  end,

  settle = function(line, lease, result, cleared)
    local state, unit, outcome = line.state, line.unit, result.outcome
    local hold = lease[unit]
    -- What is charged for an attempt whose worker has died.
    local cost = unit == 'usd' and lease.guess or unit == 'tokens' and lease.input or 1
    if cost > hold then cost = hold end
    if line.counts and lease.status == 'ended' then
      -- Take back that guess and the rest, unless an operator has cleared them since.
      if cleared == state.cleared then state.unconfirmed = max(state.unconfirmed - hold + cost, 0) end
      if cleared >= state.zeroed then state.spent = max(state.spent - cost, 0) end
    end
    if outcome ~= 'expired' then
      cost = unit == 'usd' and result.usd or unit == 'tokens' and result.input + result.output
        or outcome == 'void' and 0 or hold
    end
    if line.counts then
      if lease.status == 'live' then state.held = state.held - hold end
      if result.unsure then state.unconfirmed = state.unconfirmed + max(hold - cost, 0) end
      state.spent, state.changed = state.spent + cost, line
    end
    if cost > 0 and line.limit and state.spent + 1e-4 >= line.lowest * line.limit then
      for level in gmatch(line.levels, '[^,]+') do
        if state.spent + 1e-4 >= level * line.limit then announce_level(line, level) end
      end
    end
    return state.cleared
  end,
}
