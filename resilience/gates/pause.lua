-- Pauses, which every stack has: a provider's Retry-After or its billing or key failure, for one
-- credential, and a model opened by hand, for all.
local pause

-- Lists a counter for status reads, until `life` ms have passed.
local function list_counter(index, line, life)
  index = prefix .. index
  call('ZREMRANGEBYSCORE', index, '0', whole(now))
  call('ZADD', index, whole(now + life), sub(line.key, #prefix + 1, -#line.scope - 2) .. ' ' .. line.scope)
  call('PEXPIRE', index, '3456000000')
end

local QUIET = 900000 -- a failure that lasts is announced again after this long

pause = {
  parse = function(plan, at)
    local _, key, scope, _, ends_at = split('ssss', plan, at)
    return { gate = pause, key = prefix .. key, scope = scope, state = false }, ends_at
  end,

  decode = function(text)
    local ends, announced, reason = 0, 0, '-'
    if text then ends, announced, reason = split('<dds', text) end
    return { ends = ends, announced = announced, reason = reason, changed = false }
  end,

  save = function(line, state)
    local life = max(state.ends - now, 1)
    call('SET', line.key, pack('<dds', state.ends, state.announced, state.reason), 'PX', whole(life + QUIET))
    list_counter('breakers', line, life)
  end,

  check = function(line)
    local opened = steered and call('HGET', prefix .. 'opened', line.scope)
    local ends = opened and match(opened, '^%d+') + 0
    if ends and (ends == 0 or ends > now) then return 'manual', -1, false, whole(max(ends - now, 0)) end
    local state = line.state
    if state.ends <= now then return end
    return state.reason, state.reason == 'retry_after' and state.ends - now or -1, false, whole(state.ends - now)
  end,

  settle = function(line, _, result)
    if result.pause == '0' then return end
    local state = line.state
    if now + result.pause > state.ends then state.ends, state.reason = now + result.pause, result.reason end
    if result.reason ~= 'retry_after' and now - state.announced >= QUIET then
      state.announced = now
      announce('provider_failure', line.scope, format('endpoint=%s reason=%s until=%d',
        match(line.key, '^p:([^:]*)', #prefix + 1), result.reason, state.ends / 1000))
    end
    state.changed = line
  end,
}
