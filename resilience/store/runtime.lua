-- What Redis gives a script, for the embedded store. It returns the function that loads a script.
local call, sha1hex = ...
redis = { call = call, sha1hex = sha1hex }

-- Redis's Lua writes %d with 64 bits. lupa's uses a C long, which has 32 on Windows.
if string.format('%d', 2 ^ 40) ~= '1099511627776' then
  local format = string.format
  string.format = function(text, ...) return format((text:gsub('%%d', '%%.0f')), ...) end
end

-- Our scripts pack only strings, which end in a zero byte, and whole numbers. Here the numbers are
-- such strings too, so that all that SQLite keeps is text.
local function for_each_layout(body)
  return setmetatable({}, {
    __index = function(compiled, layout)
      local names, values, parts = {}, {}, {}
      for kind in layout:gmatch('[ds]') do
        local name = 'v' .. #names
        names[#names + 1], values[#names + 1] = name, kind == 'd' and name .. ' + 0' or name
        parts[#names] = kind == 'd' and "format('%d', " .. name .. ')' or name
      end
      local source = body:gsub('%u+', {
        NAMES = table.concat(names, ', '), VALUES = table.concat(values, ', '),
        PARTS = table.concat(parts, " .. '\\0' .. "), PATTERN = ('(%Z*)%z'):rep(#names),
      })
      compiled[layout] = assert(loadstring('local format, match = ... return ' .. source))(string.format, string.match)
      return compiled[layout]
    end,
  })
end

local packers = for_each_layout("function(NAMES) return PARTS .. '\\0' end")
local splitters = for_each_layout("function(text, at) local NAMES, ends = match(text, '^PATTERN()', at) return VALUES, ends end")
struct = {
  pack = function(layout, ...) return packers[layout](...) end,
  unpack = function(layout, text, at) return splitters[layout](text, at) end,
}

return function(source)
  local script = assert(loadstring(source))
  return function(key, args)
    KEYS, ARGV = { key }, args
    return script()
  end
end
