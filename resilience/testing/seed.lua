-- Adds spend to one ledger. ARGV: clock, family, scope, amount, and the period's start and end.
local line = { key = prefix .. ARGV[2] .. ':' .. ARGV[3], scope = ARGV[3], start = ARGV[5] + 0, ends = ARGV[6] + 0 }
local state = ledger.decode(call('GET', line.key))
state.spent = state.spent + ARGV[4]
ledger.save(line, state)
