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
-- strings are remembered for as long as no one else writes.
local python = cached(function(name) return commands[name] end)
local strings, queue, queued, now = {}, {}, 0, 0

local function flush()
  if queued > 0 then python.put(unpack(queue, 1, queued)) end
  queued = 0
end

local function put(key, member, value)
  queue[queued + 1], queue[queued + 2], queue[queued + 3], queued = key, member, value, queued + 3
  if queued >= 96 then flush() end
end

local function forward(name, ...)
  flush()
  return python[name](...)
end

local own = { ZADD = python.ZADD } -- which no queued write can concern

function own.TIME() return { math.floor(now / 1000), now % 1000 * 1000 } end

function own.MGET(...)
  local values = { ... }
  for i = 1, #values do
    local key = values[i]
    if strings[key] == nil then strings[key] = forward('GET', key) end
    values[i] = strings[key]
  end
  return values
end

function own.SET(key, value, ...)
  if ... == 'KEEPTTL' then
    strings[key] = value
    return put(key, '', value)
  end
  strings[key] = nil
  return forward('SET', key, value, ...)
end

function own.DEL(...)
  strings = {}
  return forward('DEL', ...)
end

function own.HSET(key, ...)
  local fields = { ... }
  for i = 1, #fields, 2 do put(key, fields[i], fields[i + 1]) end
end

redis = {
  sha1hex = sha1hex,
  call = function(name, ...)
    if own[name] then return own[name](...) end
    return forward(name, ...)
  end,
}

collectgarbage('setpause', 400)

return function(source)
  local script = assert(loadstring(source))
  return function(time, unchanged, key, ...)
    KEYS, ARGV, now, queued = { key }, { ... }, time, 0
    if not unchanged then strings = {} end
    local reply = script()
    flush()
    return reply
  end
end
