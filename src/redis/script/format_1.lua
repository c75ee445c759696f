-- The steps of src/redis/migration.rs, which carries format 1's state over.
local function format_1()
  local steps = {}

  -- One round of SCAN. Returns the next cursor, or -1 if it is not allowed, and the policies in the names that match.
  function steps.scan(cursor, pattern)
    local found, texts, seen = redis.pcall('SCAN', string.format('%d', cursor), 'MATCH', pattern, 'COUNT', 1000), {}, {}
    if found.err then
      return -1, ''
    end
    for _, name in ipairs(found[2]) do
      local text = string.match(name, '}:([^:]+)$')
      if text and not seen[text] then
        texts[#texts + 1], seen[text] = text, true
      end
    end
    return tonumber(found[1]), table.concat(texts, ' ')
  end

  -- Returns the microseconds until a key expires, and its value.
  function steps.read(key)
    local kind = redis.call('TYPE', key).ok
    local value = kind == 'list' and table.concat(redis.call('LRANGE', key, 0, -1))
      or kind == 'string' and redis.call('GET', key)
    return value and max(0, redis.call('PTTL', key)) * 1000 or 0, value or ''
  end

  -- Fills the open record, which is new. Format 1 counts a bucket's permit as `unit` parts.
  function steps.import(policy, value, unit)
    local period = policy.period
    if policy.is_bucket and #value == 16 then
      local owed
      written, owed = unpack_from('<dd', value)
      debt, parts = floor(owed / unit), owed % unit * (period / unit)
    elseif policy.kind == SLIDING_WINDOW and #value == 24 then
      local opening, previous, current = unpack_from('<ddd', value)
      push(opening + period, previous, 0)
      push(opening + 2 * period, current, 0)
    elseif policy.kind >= SLICED_WINDOW and #value >= 24 and #value % 24 == 0 then
      local entries, total = {}, 0
      for at = 1, #value, 24 do
        local expiry, before, after = unpack_from('<ddd', value, at)
        local tick = policy.size > 0 and ceil(period / policy.size) or 0
        time, count, note = expiry, (after - before) % 2 ^ 52, expiry - period - tick
        entries[#entries + 1], total = pack('<ddd', time, count, note), total + count
      end
      tail, last, held, oldest = table.concat(entries, '', 1, #entries - 1), #entries, total, unpack_from('<d', value)
    elseif policy.kind <= ALIGNED_WINDOW and #value == 16 then
      local opening, used = unpack_from('<dd', value)
      push(opening + period, used, opening)
    end
  end

  return steps
end
