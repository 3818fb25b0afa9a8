-- Puts back what a worker last saw, after the store has come back empty or stale.
local action = ARGV[2]

if action == 'look' then -- the latest change that an operator made, and when one last set something
  local latest = call('ZREVRANGE', prefix .. 'audit', '0', '0')[1] or ''
  return { match(latest, '^%d*'), (call('GET', prefix .. 'steered') or 0) + 0 }
end

if action == 'news' then -- each ledger, if it has been cleared or has grown since the worker saw it
  local rows = {}
  for i = 3, #ARGV, 2 do
    local state, saw = ledger.decode(call('GET', ARGV[i])), ledger.decode(ARGV[i + 1])
    local grown = state.born == saw.born and state.cleared == saw.cleared and state.spent > saw.spent
    rows[#rows + 1] = (grown or state.cleared > saw.cleared) and state.text or ''
  end
  return rows
end

local function read_born(born)
  local birth, found_stale = match(born, '^(%d+)%-?(%d*)')
  return birth, tonumber(found_stale) or 0
end

if action == 'raise' then
  local raised = 0
  for i = 3, #ARGV, 4 do
    local key = ARGV[i]
    local line = { key = key, scope = match(key, '[^:]*$'), start = ARGV[i + 2] + 0, ends = ARGV[i + 3] + 0 }
    local saw, state = ledger.decode(ARGV[i + 1]), ledger.decode(call('GET', key))
    local cleared, zeroed, spent, unconfirmed = saw.cleared, saw.zeroed, saw.spent, saw.unconfirmed
    local current = line.ends == 0 or now < line.ends * 1000
    if current and zeroed >= state.zeroed and spent + unconfirmed + cleared > 0 then
      -- How much of the ledger is from before the loss. Only that part is raised to what a worker
      -- saw, so new spend adds to the old total, and the old total counts once however many saw it.
      local old_spent, old_unconfirmed = split('<dd', call('GET', key .. ':old') or pack('<dd', 0, 0))
      local birth, found_stale = read_born(state.born)
      local seen_birth, seen_stale = read_born(saw.born)
      if birth == seen_birth and found_stale <= seen_stale then -- stale, and we are the first to see it
        local time = call('TIME')
        state.born = format('%s-%d', birth, max(time[1] * 1000000 + time[2], seen_stale + 1))
        old_spent, old_unconfirmed = state.spent, state.unconfirmed
      end
      local new_spent, new_unconfirmed = max(state.spent - old_spent, 0), max(state.unconfirmed - old_unconfirmed, 0)
      if zeroed > state.zeroed then old_spent, state.zeroed = 0, zeroed end
      if cleared > state.cleared then old_unconfirmed, state.cleared = 0, cleared end
      if spent > old_spent then old_spent, raised = spent, raised + 1 end
      state.spent = old_spent + new_spent
      if cleared == state.cleared then
        old_unconfirmed = max(old_unconfirmed, unconfirmed)
        state.unconfirmed = old_unconfirmed + new_unconfirmed
      end
      call('SET', key .. ':old', pack('<dd', old_spent, old_unconfirmed), 'PX', whole(DAY))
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
