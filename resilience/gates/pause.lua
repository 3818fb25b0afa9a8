-- Pauses, which every stack has: a provider's Retry-After or its billing or key failure, for one
-- credential, and a model opened by hand, for all. The state is "until reason announced".
local pause = {}
gates.p = pause

-- Lists a breaker or pause, for status reads.
local function list_breaker(line, life)
  local index = prefix .. 'breakers'
  call('ZREMRANGEBYSCORE', index, '0', whole(now))
  call('ZADD', index, whole(now + life), line.family .. ' ' .. line.scope)
  call('PEXPIRE', index, '3456000000')
end

function pause.parse() end

function pause.decode(text)
  if not text then return { ends = 0, reason = '-', announced = 0, line = false } end
  local ends, reason, announced = match(text, '^(%d+) (%S+) (%d+)')
  return { ends = ends + 0, reason = reason, announced = announced + 0, line = false }
end

local QUIET = 900000 -- a failure that lasts is announced again after this long

function pause.save(line, state)
  local life = max(state.ends - now, 1)
  call('SET', line.key, format('%d %s %d', state.ends, state.reason, state.announced), 'PX', whole(life + QUIET))
  list_breaker(line, life)
end

function pause.check(line)
  local opened = steered and call('HGET', prefix .. 'opened', line.scope)
  local ends = opened and match(opened, '^%d+') + 0
  if ends and (ends == 0 or ends > now) then return 'manual', -1, false, whole(max(ends - now, 0)) end
  local state = line.state
  if state.ends <= now then return end
  return state.reason, state.reason == 'retry_after' and state.ends - now or -1, false, whole(state.ends - now)
end

function pause.take() end

function pause.expire() end

function pause.settle(line, _, result)
  if result.pause == '0' then return end
  local state = line.state
  if now + result.pause > state.ends then state.ends, state.reason = now + result.pause, result.reason end
  if result.reason ~= 'retry_after' and now - state.announced >= QUIET then
    state.announced = now
    announce('provider_failure', line.scope, format('endpoint=%s reason=%s until=%d',
      match(line.family, '^p:([^:]*)'), result.reason, state.ends / 1000))
  end
  changed(line)
end
