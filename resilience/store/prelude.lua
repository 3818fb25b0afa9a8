-- What every script starts with. KEYS[1] is the namespace's key prefix, which carries the hash tag
-- for Cluster. ARGV[1] is a test clock's time in milliseconds, or empty for the store's own.
local call, format, match, gmatch, sub = redis.call, string.format, string.match, string.gmatch, string.sub
local min, max, floor, tonumber = math.min, math.max, math.floor, tonumber
-- State is packed as whole numbers ('d') and strings ('s'), several times as fast as patterns are.
local pack, split = struct.pack, struct.unpack
local prefix = KEYS[1]

local now = tonumber(ARGV[1])
if not now then
  local time = call('TIME')
  now = time[1] * 1000 + floor(time[2] / 1000)
end

-- Lua's own way to write a number keeps only 14 digits.
local function whole(number) return format('%d', number) end

-- Adds to a log that keeps its latest entries. Ids rise even if the log is lost in between.
local function append(log, text, most)
  local last = call('ZREVRANGE', log, '0', '0', 'WITHSCORES')[2]
  local id = whole(max(now * 1000, (last or 0) + 1))
  local entry = id .. ' ' .. text
  call('ZADD', log, id, entry)
  call('ZREMRANGEBYRANK', log, '0', whole(-most - 1))
  return entry
end

local notices = {}

-- Tells of a change of state, once for the whole fleet.
local function announce(kind, scope, details)
  notices[#notices + 1] = append(prefix .. 'notices', kind .. ' ' .. scope .. ' ' .. details, 10000)
  call('PEXPIRE', prefix .. 'notices', '604800000')
end

-- Whether anything was ever set by hand. Until it is, no call pays for looking.
local steered = false

-- The limit set by hand for a line's scope, or else for all the scopes of its kind; then the latter.
local function hand_set(line)
  local name = line.hand_set
  if not steered or name == '-' then return end
  if line.scope == '-' then return call('HGET', prefix .. 'limits', name) end
  local every = string.gsub(line.scope, '=[^,]*', '=*')
  local found = call('HMGET', prefix .. 'limits', name .. line.scope, name .. every)
  return found[1] or found[2], found[2]
end
