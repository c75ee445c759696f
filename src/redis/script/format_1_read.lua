-- Finds format 1's keys and values for src/redis/migration.rs.

if code == SCAN then
  -- One round. The reply has the next cursor, and the policies in the names that match.
  local pattern = ARGV[unpack_from('<H', operations, rest_at)]
  local round = redis.pcall('SCAN', format('%d', argument), 'MATCH', pattern, 'COUNT', 1000)
  local texts, seen = {}, {}
  for _, name in ipairs(round[2] or {}) do
    local text = string.match(name, '}:([^:]+)$')
    if text and not seen[text] then
      texts[#texts + 1], seen[text] = text, true
    end
  end
  status, wait, found = round.err and SPENT or DONE, tonumber(round[1] or 0), table.concat(texts, ' ')
else
  -- The reply has the microseconds until the key expires, and its value.
  local key = KEYS[index]
  local value_type = call('TYPE', key).ok
  found = value_type == 'list' and table.concat(call('LRANGE', key, 0, -1))
    or value_type == 'string' and call('GET', key) or ''
  wait = math.max(0, call('PTTL', key)) * 1000
end
taken = #found
