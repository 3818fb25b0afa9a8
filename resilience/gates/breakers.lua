-- Reads and closes breakers and pauses for `Breakers`. Each is named "family scope".
if ARGV[2] == 'list' then
  return call('ZSCAN', prefix .. 'breakers', ARGV[3], 'COUNT', '200')
end

local rows = { whole(now), notices }
for i = 3, #ARGV do
  local family, scope = match(ARGV[i], '^(%S+) (%S+)')
  local gate = sub(family, 1, 1) == 'c' and breaker or pause
  local line = { scope = scope, key = prefix .. family .. ':' .. scope }
  local text = call('GET', line.key)
  line.state = gate.decode(text)
  if text and ARGV[2] == 'close' then
    if gate == breaker then move_breaker(line, 'closed', 0, 'manual') else line.state.ends = 0 end
    gate.save(line, line.state)
  end
  local state = line.state
  rows[i] = not text and '' or gate == breaker
    and format('%s %d %d %d', state.name, state.ends, state.calls, state.failures)
    or format('%s %d 0 0', state.reason, state.ends)
end
return rows
