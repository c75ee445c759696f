-- Fills a new record from a value of format 1, which counts a bucket's permit as `cost` parts.

if is_new then
  local value = ARGV[unpack_from('<H', operations, rest_at)]
  if kind <= LEAKY_BUCKET and #value == 16 then
    local owed
    written, owed = unpack_from('<dd', value)
    debt, parts = math.floor(owed / cost), owed % cost * (period / cost)
  elseif kind <= ALIGNED_WINDOW and #value == 16 then
    local opening, used = unpack_from('<dd', value)
    push(opening + period, used, opening)
  elseif kind == SLIDING_WINDOW and #value == 24 then
    local opening, previous, current = unpack_from('<ddd', value)
    push(opening + period, previous, 0)
    push(opening + 2 * period, current, 0)
  elseif kind >= SLICED_WINDOW and #value >= 24 and #value % 24 == 0 then
    local entries, tick = {}, size > 0 and math.ceil(period / size) or 0
    for from = 1, #value, 24 do
      local expiry, before, after = unpack_from('<ddd', value, from)
      time, count, note = expiry, (after - before) % 2 ^ 52, expiry - period - tick
      entries[#entries + 1], held = pack('<ddd', time, count, note), held + count
    end
    tail, last, oldest = table.concat(entries, '', 1, #entries - 1), #entries, unpack_from('<d', value)
  end
  needed, is_dirty = now + argument, true
end
