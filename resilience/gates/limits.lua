-- Reads rate counters for `Limits`. Each is named "family scope hand_set", and gives "used/limit"
-- for each kind of limit, with the limit only if it was set by hand.
if ARGV[2] == 'list' then
  return call('ZSCAN', prefix .. 'rates', ARGV[3], 'COUNT', '200')
end

steered = call('GET', prefix .. 'steered')
local rows = {}
for i = 3, #ARGV do
  local family, scope, name = match(ARGV[i], '^(%S+) (%S+) (%S+)')
  local line = { scope = scope, hand_set = name, key = prefix .. family .. ':' .. scope }
  local state = rate.decode(call('GET', line.key))
  line.state = state
  rate.steer(line)
  drop_old_slots(line)
  if state.changed then rate.save(line, state) end
  local function figures(used, limit) return format('%d/%s', used, limit and whole(limit) or '') end
  rows[i - 2] = table.concat({
    figures(state.requests, line.rpm), figures(state.input + state.output, line.tpm),
    figures(state.input, line.input_tpm), figures(state.output, line.output_tpm),
    figures(state.live, line.concurrent),
  }, ' ')
end
return rows
