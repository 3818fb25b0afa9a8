-- The response cache. An entry is "expiry json". `index` lists "size key expiry" by expiry, and
-- `bytes` is the sum of those sizes.
local entry, index, bytes = prefix .. 'cache:' .. ARGV[2], prefix .. 'cached', prefix .. 'cached-bytes'

local kept = call('GET', entry)
local expiry = kept and match(kept, '^%d+')
if expiry and tonumber(expiry) > now then return not ARGV[3] and sub(kept, #expiry + 2) end
if not ARGV[3] then return false end

local text, ends, room = ARGV[3], now + ARGV[4], tonumber(ARGV[5])
local size = #text + 512 -- with the store's own bookkeeping

-- A Redis that fills up evicts or refuses ledgers, so the cache takes a tenth of its memory at
-- most, and nothing once it is three quarters full. The embedded store has no pcall, and no limit.
local memory = redis.pcall and redis.pcall('INFO', 'memory')
if type(memory) == 'string' then
  local most = tonumber(match(memory, '\nmaxmemory:(%d+)')) or 0
  if most > 0 then
    if match(memory, '\nused_memory:(%d+)') + size > most * 0.75 then return false end
    room = min(room, most / 10)
  end
end
if size > room then return false end

local total = tonumber(call('GET', bytes)) or 0
for _ = 1, 200 do -- so that no script holds up the store for long
  local member = call('ZRANGEBYSCORE', index, '-inf', '+inf', 'LIMIT', '0', '1')[1]
  if not member then total = 0 break end
  local its_size, key, its_end = match(member, '^(%d+) (%S+) (%d+)')
  if total + size <= room and its_end + 0 > now then break end
  call('DEL', prefix .. 'cache:' .. key)
  call('ZREM', index, member)
  total = max(total - its_size, 0)
end

if total + size <= room then
  total = total + size
  call('SET', entry, whole(ends) .. ' ' .. text, 'PX', ARGV[4])
  call('ZADD', index, whole(ends), format('%d %s %d', size, ARGV[2], ends))
end
local last = call('ZREVRANGE', index, '0', '0', 'WITHSCORES')[2] or now
local life = whole(max(last - now, 0) + 1000)
call('SET', bytes, whole(total), 'PX', life)
call('PEXPIRE', index, life)
return false
