-- What workers declare, what operators set by hand, and the log of who did so.
local action = ARGV[2]
local KEPT = 35 * 86400000 -- how long a declaration outlives the last worker that made it

if action == 'declare' then
  for i = 3, #ARGV, 2 do call('HSET', prefix .. 'declared', ARGV[i], whole(now) .. ' ' .. ARGV[i + 1]) end
  call('PEXPIRE', prefix .. 'declared', whole(KEPT))
elseif action == 'declared' then
  local fields, current = call('HGETALL', prefix .. 'declared'), {}
  for i = 2, #fields, 2 do
    local published, text = match(fields[i], '^(%d+) (.*)')
    if now - published < KEPT then current[#current + 1] = text end
  end
  return current
elseif action == 'set' then
  local key, name, value = prefix .. ARGV[3], ARGV[4], ARGV[5]
  local before = call('HGET', key, name)
  call('SET', prefix .. 'steered', whole(max(now, (call('GET', prefix .. 'steered') or 0) + 1)))
  if value == '' then call('HDEL', key, name) else call('HSET', key, name, value) end
  return before
elseif action == 'scan' then
  return call('HSCAN', prefix .. ARGV[3], ARGV[4], 'COUNT', '500')
elseif action == 'log' then
  append(prefix .. 'audit', ARGV[3], 10000)
elseif action == 'changes' then
  return call('ZREVRANGE', prefix .. 'audit', '0', ARGV[3])
end
