-- Reads and steers ledgers for `BudgetTracker`.
local action, family, names = ARGV[2], ARGV[3], ARGV[4]

if action == 'list' then -- one page of one index, biggest spenders first
  return call('ZREVRANGE', prefix .. family .. ':' .. ARGV[4], ARGV[5], ARGV[6], 'WITHSCORES')
end

if action == 'scan' then -- every scope of one index, even while spend reorders it
  return call('ZSCAN', prefix .. family .. ':' .. ARGV[4], ARGV[5], 'COUNT', '200')
end

steered = call('GET', prefix .. 'steered')
local rows = {}
for i = 5, #ARGV do
  local line = { scope = ARGV[i], hand_set = names }
  line.key = prefix .. family .. ':' .. line.scope
  local text = call('GET', line.key)
  local state = ledger.decode(text)
  if not text and action == 'reset' then
    -- The store may have lost this ledger, and a worker must not then put the old total back.
    line.start = floor(now / 1000)
    line.ends = match(family, '^b:%a+:total:') and 0 or line.start + 31 * 86400
  end
  if action == 'reset' or (text and action == 'release') then
    state.unconfirmed, state.cleared = 0, max(now, state.cleared + 1)
    if action == 'reset' then state.spent, state.zeroed = 0, state.cleared end
    ledger.save(line, state)
  end
  rows[i - 4] = format('%d %d %d %s %s', state.spent, state.held, state.unconfirmed,
    text and state.terms or '?', hand_set(line) or '?')
end
return rows
