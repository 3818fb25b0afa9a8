-- Reads rate counters for `Limits`. Each is named "family scope hand_set".
if ARGV[2] == 'list' then
  return call('ZSCAN', prefix .. 'rates', ARGV[3], 'COUNT', '200')
end

steered = call('GET', prefix .. 'steered')
local rows = {}
for i = 3, #ARGV do
  local family, scope, name = match(ARGV[i], '^(%S+) (%S+) (%S+)')
  local line = { family = family, scope = scope, hand_set = name, key = prefix .. family .. ':' .. scope }
  local state = rate.decode(call('GET', line.key))
  line.state = state
  rate.parse(line, '1 - - - - -')
  drop_old_slots(line)
  local row = {}
  for index = 1, 5 do
    local limit = line.limit[index]
    row[index] = format('%d/%s', index == 5 and state.live or measure(index, state), limit and whole(limit) or '')
  end
  rows[i - 2] = table.concat(row, ' ')
end
for i = 1, #unsaved do rate.save(unsaved[i], unsaved[i].state) end
return rows
