-- Rate limits, as a queue of 100 ms slots with running totals. A slot leaves the totals 60 s after
-- its last admission, so no rolling minute can hold more than the limit.
--
-- The counter is "requests input output live oldest due" followed by the newest slot, as
-- "number last requests input output". `due` is when the oldest slot leaves, at the earliest. Older
-- slots are fields of a hash: "last requests input output next".
local rate = {}
gates.r = rate

local MINUTE = 60000
local RATE_LIMITS = { 'rpm', 'tpm', 'input_tpm', 'output_tpm', 'concurrent' }

function rate.parse(line, options)
  local cached, rpm, tpm, input, output, concurrent = match(options, '^(%d) (%S+) (%S+) (%S+) (%S+) (%S+)')
  line.cached = cached == '1'
  line.limit = { tonumber(rpm), tonumber(tpm), tonumber(input), tonumber(output), tonumber(concurrent) }
  if not steered or line.hand_set == '-' then return end
  -- What is set for one scope wins over what is set for all, limit by limit.
  local set = (hand_set(line) or '') .. ' ' .. (call('HGET', prefix .. 'limits', 'rate:-') or '')
  for i, name in ipairs(RATE_LIMITS) do
    line.limit[i] = tonumber(match(' ' .. set, ' ' .. name .. '=(%d+)') or '') or line.limit[i]
  end
end

function rate.decode(text)
  local requests, input, output, live, oldest, due, number, last, its_requests, its_input, its_output = match(
    text or '0 0 0 0 0 0 0 0 0 0 0', '^(%d+) (%d+) (%d+) (%d+) (%d+) (%d+) (%d+) (%d+) (%d+) (%d+) (%d+)')
  return {
    requests = requests + 0, input = input + 0, output = output + 0, live = live + 0,
    oldest = oldest + 0, due = due + 0, number = number + 0, line = false,
    newest = { last = last + 0, requests = its_requests + 0, input = its_input + 0, output = its_output + 0 },
  }
end

function rate.save(line, state)
  local slot = state.newest
  call('SET', line.key, format('%d %d %d %d %d %d %d %d %d %d %d', max(state.requests, 0),
    max(state.input, 0), max(state.output, 0), max(state.live, 0), state.oldest, state.due, state.number,
    slot.last, max(slot.requests, 0), max(slot.input, 0), max(slot.output, 0)),
    'PX', state.live > 0 and '86400000' or '120000')
end

local function read_slot(line, number)
  if number == line.state.number then return line.state.newest end
  local text = call('HGET', line.key .. ':slots', whole(number))
  if not text then return { last = 0, requests = 0, input = 0, output = 0, next = line.state.number } end
  local last, requests, input, output, following = match(text, '^(%d+) (%d+) (%d+) (%d+) (%d+)')
  return { last = last + 0, requests = requests + 0, input = input + 0, output = output + 0, next = following + 0 }
end

local function write_slot(line, number, slot)
  call('HSET', line.key .. ':slots', whole(number), format('%d %d %d %d %d', slot.last,
    max(slot.requests, 0), max(slot.input, 0), max(slot.output, 0), slot.next))
end

local function add_use(to, requests, input, output)
  to.requests, to.input, to.output = to.requests + requests, to.input + input, to.output + output
end

local function drop_old_slots(line)
  local state = line.state
  if state.oldest == 0 or now < state.due then return end
  changed(line)
  if now >= state.newest.last + MINUTE then
    state.requests, state.input, state.output, state.oldest, state.number = 0, 0, 0, 0, 0
    return call('DEL', line.key .. ':slots')
  end
  while true do
    local slot = read_slot(line, state.oldest)
    state.due = slot.last + MINUTE
    if now < state.due then return end
    call('HDEL', line.key .. ':slots', whole(state.oldest))
    add_use(state, -slot.requests, -slot.input, -slot.output)
    state.oldest = slot.next
  end
end

-- What a slot, a counter or a lease amounts to under the limit with this index.
local function measure(index, use)
  if index == 1 then return use.requests or 1 end
  return (index ~= 4 and use.input or 0) + (index ~= 3 and use.output or 0)
end

local function wait_for_room(line, index, excess)
  local number = line.state.oldest
  while true do
    local slot = read_slot(line, number)
    excess = excess - measure(index, slot)
    if excess <= 0 or not slot.next then return slot.last + MINUTE - now end
    number = slot.next
  end
end

function rate.check(line, lease)
  drop_old_slots(line)
  local state, limits = line.state, line.limit
  for index = 1, 4 do
    local limit = limits[index]
    local used, wanted = limit and measure(index, state), limit and measure(index, lease)
    if limit and wanted > 0 and used + wanted > limit then
      local figures = format('%d %d %d', limit, used, wanted)
      if wanted > limit then return RATE_LIMITS[index], -1, false, figures end
      -- Calls in flight may settle for fewer tokens than they reserved.
      local wait = wait_for_room(line, index, used + wanted - limit)
      return RATE_LIMITS[index], wait, index > 1 and state.live > 0, figures
    end
  end
  if limits[5] and state.live >= limits[5] and not lease.nested then
    return 'concurrent', -1, limits[5] > 0, format('%d %d 1', limits[5], state.live)
  end
end

function rate.take(line, lease)
  if not line.counts then return end
  local state, number = line.state, floor(now / 100)
  if number > state.number then
    if state.oldest == 0 then
      state.oldest, state.due = number, now + MINUTE
    else
      state.newest.next = number
      write_slot(line, state.number, state.newest)
      call('PEXPIRE', line.key .. ':slots', '120000')
    end
    state.number, state.newest = number, { last = now, requests = 0, input = 0, output = 0 }
  end
  state.newest.last, state.live = max(state.newest.last, now), state.live + 1
  add_use(state, 1, lease.input, lease.output)
  add_use(state.newest, 1, lease.input, lease.output)
  changed(line)
  return whole(state.number)
end

function rate.expire(line)
  if not line.counts then return end
  line.state.live = max(line.state.live - 1, 0)
  changed(line)
end

function rate.settle(line, lease, result, number)
  if not line.counts then return end
  if lease.status == 'live' then rate.expire(line) end
  local state = line.state
  number = number + 0
  if result.unsure or state.oldest == 0 or number < state.oldest then return end
  local requests = result.outcome == 'void' and -1 or 0
  local input = result.input - (line.cached and 0 or result.cached) - lease.input
  local slot = read_slot(line, number)
  if slot.last == 0 then return end
  add_use(state, requests, input, result.output - lease.output)
  add_use(slot, requests, input, result.output - lease.output)
  if slot.next then write_slot(line, number, slot) end
  changed(line)
end
