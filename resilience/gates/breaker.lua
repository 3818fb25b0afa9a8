-- Breakers. The state has:
--   era     changes at each transition, so that a result from before it changes nothing
--   ends    when an open breaker lets a probe through; 1 while a half-open one's probe is out
--   streak  the times of the latest failures in a row
--   tenth   when the current tenth of the window began, with its `good` and `bad` results
--   older   "start,good,bad;" for the earlier tenths; `calls` and `failures` sum them all
--   roll    when the next tenth begins, or the oldest leaves the window
local breaker
local BREAKER = '<sddddddddss'
local LEAST_CALLS = 10

local function move_breaker(line, name, wait, cause)
  local state, before = line.state, line.state.name
  state.name, state.era, state.life, state.changed = name, max(now, state.era + 1), wait, line
  state.ends = name == 'open' and now + wait or 0
  state.calls, state.failures, state.tenth, state.good, state.bad, state.roll = 0, 0, 0, 0, 0, 0
  state.streak, state.older = '', ''
  if before == name then return end
  local kind = (name == 'open' and 'breaker_opened') or (name == 'closed' and 'breaker_closed') or 'breaker_half_open'
  announce(kind, line.scope, format('endpoint=%s from=%s reason=%s until=%d',
    match(line.key, '^c:([^:]*)', #prefix + 1), before, cause, state.ends / 1000))
end

breaker = {
  parse = function(plan, at)
    local counts, key, scope, _, options, ends_at = split('sssss', plan, at)
    return {
      gate = breaker, counts = counts == '1', key = prefix .. key, scope = scope, options = options, state = false,
    }, ends_at
  end,

  decode = function(text)
    local name, era, ends, calls, failures, tenth, good, bad, roll, streak, older =
      split(BREAKER, text or pack(BREAKER, 'closed', 0, 0, 0, 0, 0, 0, 0, 0, '', ''))
    return {
      name = name, era = era, ends = ends, calls = calls, failures = failures, tenth = tenth, good = good,
      bad = bad, roll = roll, streak = streak, older = older, life = false, changed = false,
    }
  end,

  save = function(line, state)
    local text = pack(BREAKER, state.name, state.era, state.ends, state.calls, state.failures,
      state.tenth, state.good, state.bad, state.roll, state.streak, state.older)
    if not state.life then return call('SET', line.key, text, 'KEEPTTL') end
    call('SET', line.key, text, 'PX', whole(state.life + 86400000))
    list_counter('breakers', line, state.life + 86400000)
  end,

  check = function(line)
    local state = line.state
    if state.name == 'open' and now < state.ends then return 'open', -1, false, whole(state.ends - now) end
    if state.name == 'half-open' and state.ends == 1 then return 'probing', -1, false, '1000' end
  end,

  take = function(line, lease)
    local state = line.state
    if state.name ~= 'closed' and line.counts then
      move_breaker(line, 'half-open', 0, 'cooldown')
      state.ends, lease.probe = 1, true
    end
    return state.era
  end,

  settle = function(line, _, result, era)
    local state, outcome = line.state, result.outcome
    if era ~= state.era or not line.counts then return end
    if outcome ~= 'ok' and outcome ~= 'failed' then
      -- A probe that ends with no word on the model's health makes way for another.
      if state.name == 'half-open' then move_breaker(line, 'half-open', 0, '-') end
      return
    end
    state.changed = line
    if outcome == 'ok' and state.failures == 0 and now < state.roll then -- all is well
      state.calls, state.good = state.calls + 1, state.good + 1
      return
    end
    local errors, within, cooldown, rate = match(line.options, '^(%d+) (%d+) (%d+) (%S+)')
    within, cooldown = within + 0, cooldown + 0
    if state.name ~= 'closed' then
      return move_breaker(line, outcome == 'ok' and 'closed' or 'open', cooldown, 'probe')
    end
    if now >= state.roll then
      local kept, all = {}, state.older .. format('%d,%d,%d;', state.tenth, state.good, state.bad)
      state.calls, state.failures, state.roll = 0, 0, now + math.ceil(within / 10)
      for entry, start, good, bad in gmatch(all, '((%d+),(%d+),(%d+);)') do
        if now - start < within then
          kept[#kept + 1], state.roll = entry, min(state.roll, start + within)
          state.calls, state.failures = state.calls + good + bad, state.failures + bad
        end
      end
      state.older, state.tenth, state.good, state.bad, state.life = table.concat(kept), now, 0, 0, within
    end
    state.calls = state.calls + 1
    if outcome == 'ok' then
      state.good, state.streak = state.good + 1, ''
    else
      local times = {}
      for time in gmatch(state.streak .. ' ' .. whole(now), '%d+') do
        if now - time < within then times[#times + 1] = time end
      end
      state.bad, state.failures, state.streak = state.bad + 1, state.failures + 1, table.concat(times, ' ')
      if #times >= errors + 0 then return move_breaker(line, 'open', cooldown, 'errors') end
    end
    if state.calls >= LEAST_CALLS and state.failures / state.calls >= rate + 0 then
      move_breaker(line, 'open', cooldown, 'failure_rate')
    end
  end,
}
