-- Puts back what a worker last saw, after the store has come back empty or stale.
local action = ARGV[2]

if action == 'look' then -- the latest change that an operator made, and when one last set something
  local latest = call('ZREVRANGE', prefix .. 'audit', '0', '0')[1] or ''
  return { match(latest, '^%d*'), (call('GET', prefix .. 'steered') or 0) + 0 }
end

if action == 'read' then
  local rows = {}
  for i = 3, #ARGV do rows[i - 2] = ledger.report(ARGV[i], ledger.decode(call('GET', ARGV[i]))) end
  return rows
end

if action == 'raise' then
  local raised = 0
  for i = 3, #ARGV, 4 do
    local key = ARGV[i]
    local line = { key = key, scope = match(key, '[^:]*$'), start = ARGV[i + 2] + 0, ends = ARGV[i + 3] + 0 }
    local cleared, zeroed, born, spent, unconfirmed = match(ARGV[i + 1], '(%d+) (%d+) (%d+) (%d+) (%d+)')
    cleared, zeroed, born, spent, unconfirmed = cleared + 0, zeroed + 0, born + 0, spent + 0, unconfirmed + 0
    local state = ledger.decode(call('GET', key))
    local current = line.ends == 0 or now < line.ends * 1000
    if current and zeroed >= state.zeroed and spent + unconfirmed + cleared > 0 then
      -- A stale ledger is born again, so that what is spent from now on adds to the old total.
      if state.born <= born then state.born, state.carried = max(now, born + 1), state.spent end
      if zeroed > state.zeroed then
        state.spent, state.carried, state.zeroed = max(state.spent - state.carried, 0), 0, zeroed
      end
      if spent > state.carried then
        state.spent, state.carried, raised = state.spent + spent - state.carried, spent, raised + 1
      end
      if cleared > state.cleared then state.unconfirmed, state.cleared = 0, cleared end
      if cleared == state.cleared then state.unconfirmed = max(state.unconfirmed, unconfirmed) end
      ledger.save(line, state)
    end
  end
  return raised
end

if action == 'set' then -- what was set by hand, unless the store knows of a later change
  local ours, theirs = ARGV[3] + 0, (call('GET', prefix .. 'steered') or 0) + 0
  if ours > theirs then
    call('SET', prefix .. 'steered', ARGV[3])
    call('DEL', prefix .. 'limits', prefix .. 'opened')
  end
  for i = 4, ours >= theirs and #ARGV or 0, 3 do call('HSET', prefix .. ARGV[i], ARGV[i + 1], ARGV[i + 2]) end
  return
end

local own = prefix .. 'w:' .. ARGV[3]

if action == 'leases' then
  local fields, ids = call('HGETALL', own), {}
  for i = 1, #fields, 2 do ids[#ids + 1] = tonumber(fields[i]) end
  return ids
end

if action == 'finish' then -- from now on the worker's scripts run again
  local known = call('HGET', own, 'worker')
  if not known then return end
  local lowest, renewed = split('<dd', known)
  call('HSET', own, 'worker', pack('<ddd', lowest, renewed, ARGV[4] + 0))
end
