-- Rate limits, as a queue of 100 ms slots with running totals. A slot leaves the totals 60 s after
-- its last admission, so no rolling minute can hold more than the limit.
--
-- The counter has the totals, the attempts in flight (`live`), the number of the oldest slot and
-- when it leaves at the earliest (`due`), and the newest slot. Older slots are fields of a hash.
-- It `lasts` a day while attempts are in flight, counted again from each new slot.
local rate
local COUNTER, SLOT, MINUTE = '<ddddddddddd', '<ddddd', 60000

local function read_slot(line, number)
  if number == line.state.number then return line.state.newest end
  local text = call('HGET', line.key .. ':slots', whole(number)) or pack(SLOT, 0, 0, 0, 0, line.state.number)
  local last, requests, input, output, following = split(SLOT, text)
  return { last = last, requests = requests, input = input, output = output, next = following }
end

local function write_slot(line, number, slot)
  call('HSET', line.key .. ':slots', whole(number), pack(SLOT, slot.last, slot.requests, slot.input, slot.output, slot.next))
end

local function add_use(to, requests, input, output)
  to.requests, to.input, to.output = to.requests + requests, to.input + input, to.output + output
end

local function drop_old_slots(line)
  local state = line.state
  if state.oldest == 0 or now < state.due then return end
  state.changed = line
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

rate = {
  parse = function(plan, at)
    local counts, key, scope, name, cached, rpm, tpm, input, output, concurrent, ends_at = split('ssssssssss', plan, at)
    return {
      gate = rate, counts = counts == '1', key = prefix .. key, scope = scope, hand_set = name, cached = cached == '1',
      rpm = rpm ~= '-' and rpm + 0, tpm = tpm ~= '-' and tpm + 0, input_tpm = input ~= '-' and input + 0,
      output_tpm = output ~= '-' and output + 0, concurrent = concurrent ~= '-' and concurrent + 0, state = false,
    }, ends_at
  end,

  -- What is set by hand for one scope wins over what is set for all, limit by limit.
  steer = function(line)
    local winner, for_all = hand_set(line)
    for name, limit in gmatch((for_all or '') .. ' ' .. (winner or ''), '([%a_]+)=(%d+)') do line[name] = limit + 0 end
  end,

  decode = function(text)
    local requests, input, output, live, oldest, due, number, last, its_requests, its_input, its_output =
      split(COUNTER, text or pack(COUNTER, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0))
    return {
      requests = requests, input = input, output = output, live = live, oldest = oldest, due = due,
      number = number, changed = false, lasts = live > 0,
      newest = { last = last, requests = its_requests, input = its_input, output = its_output },
    }
  end,

  save = function(line, state)
    local slot = state.newest
    local text = pack(COUNTER, state.requests, state.input, state.output, state.live, state.oldest, state.due,
      state.number, slot.last, slot.requests, slot.input, slot.output)
    if state.lasts and state.live > 0 then return call('SET', line.key, text, 'KEEPTTL') end
    call('SET', line.key, text, 'PX', state.live > 0 and '86400000' or '120000')
  end,

  check = function(line, lease)
    drop_old_slots(line)
    local state, name, requests, input, output = line.state, nil, 0, 0, 0
    if line.rpm and state.requests >= line.rpm then
      name, requests = 'rpm', 1
    elseif line.tpm and state.input + state.output + lease.input + lease.output > line.tpm then
      name, input, output = 'tpm', 1, 1
    elseif line.input_tpm and state.input + lease.input > line.input_tpm then
      name, input = 'input_tpm', 1
    elseif line.output_tpm and lease.output > 0 and state.output + lease.output > line.output_tpm then
      name, output = 'output_tpm', 1
    elseif line.concurrent and state.live >= line.concurrent and not lease.nested then
      return 'concurrent', -1, line.concurrent > 0, format('%d %d 1', line.concurrent, state.live)
    else
      return
    end
    local function measure(use) return (use.requests or 1) * requests + use.input * input + use.output * output end
    local figures = format('%d %d %d', line[name], measure(state), measure(lease))
    if measure(lease) > line[name] then return name, -1, false, figures end
    local excess, slot = measure(state) + measure(lease) - line[name], { next = state.oldest }
    while excess > 0 and slot.next do
      slot = read_slot(line, slot.next)
      excess = excess - measure(slot)
    end
    -- Calls in flight may settle for fewer tokens than they reserved.
    return name, max(slot.last + MINUTE - now, 1), requests == 0 and state.live > 0, figures
  end,

  take = function(line, lease)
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
      if floor(number / 600) > floor(state.number / 600) then list_counter('rates', line, 3 * MINUTE) end
      state.number, state.newest, state.lasts = number, { last = now, requests = 0, input = 0, output = 0 }, false
    end
    state.newest.last, state.live, state.changed = max(state.newest.last, now), state.live + 1, line
    add_use(state, 1, lease.input, lease.output)
    add_use(state.newest, 1, lease.input, lease.output)
    return state.number
  end,

  settle = function(line, lease, result, number)
    if not line.counts then return end
    local state = line.state
    state.changed = line
    if lease.status == 'live' then state.live = max(state.live - 1, 0) end
    if result.unsure or state.oldest == 0 or number < state.oldest then return end
    local slot, requests = read_slot(line, number), result.outcome == 'void' and -1 or 0
    if slot.last == 0 then return end
    local input = result.input - (line.cached and 0 or result.cached) - lease.input
    add_use(state, requests, input, result.output - lease.output)
    add_use(slot, requests, input, result.output - lease.output)
    if slot.next then write_slot(line, number, slot) end
  end,
}
