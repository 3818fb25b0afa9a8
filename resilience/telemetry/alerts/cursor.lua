-- One destination's way through the log of notices. Its cursor is "id refreshed": the last notice
-- dealt with. Its claim is "worker until": who may post to its address. Claims run on real time,
-- whatever a test's clock says, since posts do.
local action, me, span = ARGV[2], ARGV[3], ARGV[4] + 0
local claim_key, cursor_key = prefix .. 'alerts:claim:' .. ARGV[5], prefix .. 'alerts:cursor:' .. ARGV[6]
local start, done, page, has_own = ARGV[7] + 0, ARGV[8] + 0, ARGV[9], ARGV[10] == '1'

local KEPT = 2 * 86400000 -- a destination that no worker has had for this long starts anew
local LOOK_BACK = 600000
local time = call('TIME')
local real = time[1] * 1000 + floor(time[2] / 1000)

local cursor, refreshed = match(call('GET', cursor_key) or '', '^(%d+) (%d+)')
if not cursor or done > cursor + 0 or real - refreshed > 3600000 then
  -- The namespace's first destinations look back, in case a worker died before it got this far.
  local began = call('GET', prefix .. 'alerts:began') or whole(now * 1000)
  call('SET', prefix .. 'alerts:began', began, 'PX', whole(KEPT))
  if start <= began + 0 then start = start - LOOK_BACK * 1000 end
  cursor = max(tonumber(cursor) or start, done)
  call('SET', cursor_key, format('%d %d', cursor, real), 'PX', whole(KEPT))
end

local owner, ends = match(call('GET', claim_key) or '- 0', '^(%S+) (%d+)')
local wait = owner ~= me and ends - real or 0

local function claim(worker)
  call('SET', claim_key, format('%s %d', worker, real + span), 'PX', whole(span + 1000))
end

if action == 'take' then
  local entries = call('ZRANGEBYSCORE', prefix .. 'notices', whole(cursor + 1), '+inf',
    'LIMIT', '0', wait > 0 and '1' or page)
  if #entries == 0 and not has_own then return { 0, entries } end
  if wait > 0 then return { wait, {} } end
  claim(me)
  return { 0, entries }
elseif owner == me then
  -- 'renew' keeps the claim. 'release' leaves it to nobody, for the pause before the next post.
  claim(action == 'renew' and me or '-')
end
