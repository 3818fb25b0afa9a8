-- Breakers. The state is "name era until calls failures streak tenth good bad older".
--   era     changes at each transition, so that a result from before it changes nothing
--   until   when an open breaker lets a probe through; 1 while a half-open one's probe is out
--   streak  the times of the latest failures in a row
--   tenth   when the current tenth of the window began, with its `good` and `bad` results
--   older   "start,good,bad;" for the earlier tenths; `calls` and `failures` sum them all
local breaker = {}
gates.c = breaker

local LEAST_CALLS = 10

function breaker.parse() end

local function breaker_options(line)
  local errors, within, cooldown, rate = match(line.options, '^(%d+) (%d+) (%d+) (%S+)')
  return errors + 0, within + 0, cooldown + 0, rate + 0
end

function breaker.decode(text)
  text = text or 'closed 0 0 0 0 ; 0 0 0 '
  local name, era, ends, calls, failures, streak, tenth, good, bad, older =
    match(text, '^(%S+) (%d+) (%d+) (%d+) (%d+) (%S+) (%d+) (%d+) (%d+) ()')
  return {
    name = name, era = era, ends = ends, calls = calls, failures = failures, streak = streak,
    tenth = tenth, good = good, bad = bad, older = sub(text, older), life = false, line = false,
  }
end

function breaker.save(line, state)
  local text = format('%s %s %d %d %d %s %d %d %d ', state.name, state.era, state.ends, state.calls,
    state.failures, state.streak, state.tenth, state.good, state.bad) .. state.older
  if not state.life then return call('SET', line.key, text, 'KEEPTTL') end
  call('SET', line.key, text, 'PX', whole(state.life + 86400000))
  list_breaker(line, state.life + 86400000)
end

local function move_breaker(line, name, wait, cause)
  local state, before = line.state, line.state.name
  state.name, state.era, state.life = name, whole(max(now, state.era + 1)), wait
  state.ends = name == 'open' and now + wait or 0
  state.calls, state.failures, state.streak, state.tenth, state.good, state.bad, state.older = 0, 0, ';', 0, 0, 0, ''
  changed(line)
  if before == name then return end
  local kind = (name == 'open' and 'breaker_opened') or (name == 'closed' and 'breaker_closed') or 'breaker_half_open'
  announce(kind, line.scope, format('endpoint=%s from=%s reason=%s until=%d',
    sub(line.family, 3), before, cause, state.ends / 1000))
end

function breaker.check(line)
  local state = line.state
  if state.name == 'closed' then return end
  if state.name == 'open' and now < state.ends + 0 then return 'open', -1, false, whole(state.ends - now) end
  if state.name == 'half-open' and state.ends + 0 == 1 then return 'probing', -1, false, '1000' end
end

function breaker.take(line, lease)
  local state = line.state
  if state.name ~= 'closed' and line.counts then
    move_breaker(line, 'half-open', 0, 'cooldown')
    state.ends, lease.probe = 1, true
  end
  return state.era
end

-- A probe that ends with no word on the model's health makes way for another.
function breaker.expire(line, _, era)
  if line.counts and era == line.state.era and line.state.name == 'half-open' then
    move_breaker(line, 'half-open', 0, '-')
  end
end

local function begin_tenth(state, within)
  local kept, calls, failures = {}, 0, 0
  local all = state.older .. format('%d,%d,%d;', state.tenth, state.good, state.bad)
  for entry, start, good, bad in gmatch(all, '((%d+),(%d+),(%d+);)') do
    if now - start < within then
      kept[#kept + 1], calls, failures = entry, calls + good + bad, failures + bad
    end
  end
  state.older, state.calls, state.failures = table.concat(kept), calls, failures
  state.tenth, state.good, state.bad, state.life = now, 0, 0, within
end

local function lengthen_streak(state, within)
  local times = {}
  for time in gmatch(state.streak, '%d+') do
    if now - time < within then times[#times + 1] = time end
  end
  times[#times + 1] = whole(now)
  state.streak = table.concat(times, ';')
  return #times
end

function breaker.settle(line, lease, result, era)
  local state, outcome = line.state, result.outcome
  if era ~= state.era or not line.counts then return end
  if outcome ~= 'ok' and outcome ~= 'failed' then return breaker.expire(line, lease, era) end
  local errors, within, cooldown, rate = breaker_options(line)
  if state.name ~= 'closed' then
    return move_breaker(line, outcome == 'ok' and 'closed' or 'open', cooldown, 'probe')
  end
  local oldest = match(state.older, '^%d+')
  if now - state.tenth >= within / 10 or (oldest and now - oldest >= within) then begin_tenth(state, within) end
  state.calls = state.calls + 1
  changed(line)
  if outcome == 'ok' then
    state.good, state.streak = state.good + 1, ';'
  else
    state.bad, state.failures = state.bad + 1, state.failures + 1
    if lengthen_streak(state, within) >= errors then return move_breaker(line, 'open', cooldown, 'errors') end
  end
  if state.calls >= LEAST_CALLS and state.failures / state.calls >= rate then
    move_breaker(line, 'open', cooldown, 'failure_rate')
  end
end
