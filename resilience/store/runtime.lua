-- What Redis gives a script, for the embedded store. It returns the function that loads a script.
local commands, sha1hex = ...
local unpack = unpack

-- Redis's Lua writes %d with 64 bits. lupa's uses a C long, which has 32 on Windows.
if string.format('%d', 2 ^ 40) ~= '1099511627776' then
  local format = string.format
  string.format = function(text, ...) return format((text:gsub('%%d', '%%.0f')), ...) end
end

-- Our scripts pack only strings, which end in a zero byte, and whole numbers. Here the numbers are
-- such strings too, so that all that SQLite keeps is text.
local function cached(make)
  return setmetatable({}, { __index = function(made, name) made[name] = make(name) return made[name] end })
end

local formats = cached(function(layout) return (layout:gsub('<', ''):gsub('.', '%%%0\0')) end)
local splitters = cached(function(layout)
  local names, values = {}, {}
  for kind in layout:gmatch('[ds]') do
    local name = 'v' .. #names
    names[#names + 1], values[#names + 1] = name, kind == 'd' and name .. ' + 0' or name
  end
  local source = "local match = ... return function(text, at) local %s, ends = match(text, '^%s()', at) return %s, ends end"
  return assert(loadstring(source:format(table.concat(names, ','), ('(%Z*)%z'):rep(#names), table.concat(values, ','))))(string.match)
end)
local format = string.format
struct = {
  pack = function(layout, ...) return format(formats[layout], ...) end,
  unpack = function(layout, text, at) return splitters[layout](text, at) end,
}

-- Each SQL statement costs as much as a gate does. So plain writes are queued and made in one, and
-- values are remembered for as long as no one else writes. A string is a hash with one field, ''.
local python = cached(function(name) return commands[name] end)
local MOST_BYTES = 500000
local known, bytes, queue, queued, now = nil, 0, {}, 0, 0

local function forget() known, bytes = cached(function() return {} end), 0 end

local function remember(key, field, value)
  known[key][field], bytes = value, bytes + #key + #field + #(value or '')
end

local function flush()
  if queued > 0 then python.put(unpack(queue, 1, queued)) end
  queued = 0
end

local function forward(name, ...)
  flush()
  return python[name](...)
end

local function get(key, field)
  local fields = known[key]
  if fields[field] == nil then remember(key, field, forward('get', key, field)) end
  return fields[field]
end

local function put(key, field, value)
  remember(key, field, value)
  queue[queued + 1], queue[queued + 2], queue[queued + 3], queued = key, field, value, queued + 3
  if queued >= 96 then flush() end
end

local own = { HGET = get, ZADD = python.ZADD } -- No queued write is to a sorted set.

function own.TIME() return { math.floor(now / 1000), now % 1000 * 1000 } end

function own.GET(key) return get(key, '') end

function own.MGET(...)
  local values = { ... }
  for i = 1, #values do values[i] = get(values[i], '') end
  return values
end

function own.HMGET(key, ...)
  local values = { ... }
  for i = 1, #values do values[i] = get(key, values[i]) end
  return values
end

function own.SET(key, value, option, ...)
  if option == 'NX' then return not get(key, '') and own.SET(key, value, ...) end
  put(key, '', value)
  if option ~= 'KEEPTTL' then forward(option == 'PX' and 'PEXPIRE' or 'PERSIST', key, ...) end
  return true
end

function own.HSET(key, ...)
  local fields = { ... }
  for i = 1, #fields, 2 do put(key, fields[i], fields[i + 1]) end
end

function own.HDEL(key, ...)
  for _, field in ipairs({ ... }) do known[key][field] = nil end
  forward('HDEL', key, ...)
end

function own.DEL(...)
  for _, key in ipairs({ ... }) do known[key] = nil end
  forward('DEL', ...)
end

redis = {
  sha1hex = sha1hex,
  call = function(name, ...)
    if own[name] then return own[name](...) end
    return forward(name, ...)
  end,
}

return function(source)
  local script = assert(loadstring(source))
  return function(time, unchanged, key, ...)
    KEYS, ARGV, now, queued = { key }, { ... }, time, 0
    if not unchanged then forget() end
    local reply = script()
    flush()
    if bytes > MOST_BYTES then forget() end
    return reply
  end
end
