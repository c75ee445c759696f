-- Opens the record of `KEYS[index]`, or a new one that has no rule.

local value, stored_format = values[index], FORMAT
if value == nil then
  value = redis.pcall('GETRANGE', KEYS[index], '-256', '-1')
  value = value ~= '' and (value.err and '' or value)
elseif not value and call('EXISTS', KEYS[index]) == 1 then
  value = ''
end
needed, page, receipts, tail, is_reshaped = 0, nil, '', '', not value
if not value then
  rule, paused, epoch, expires, length, written, debt, parts = nil, 0, now, 0, 0, now, 0, 0
  base, first, last, oldest, held, time, count, note, tail_first = 1, 1, 0, 0, 0, 0, 0, 0, 1
elseif #value >= FOOTER_SIZE then
  local footer_at, receipts_size = #value - FOOTER_SIZE
  rule, paused, epoch, expires, base, first, last, oldest, time, note, length, receipts_size, stored_format,
    written, debt, parts, held, count = unpack_from(FOOTER, value, footer_at + 1)
  tail_first = last
  if length == #value and last > base then
    tail, tail_first = sub(value, 1, (last - base) * 24), base
  end
  if receipts_size > 0 then
    receipts = receipts_size <= footer_at and sub(value, footer_at - receipts_size + 1, footer_at)
      or call('GETRANGE', KEYS[index], -FOOTER_SIZE - receipts_size, -FOOTER_SIZE - 1)
  end
else
  stored_format = nil
end
if stored_format ~= FORMAT then
  status, open_index = FOREIGN_VALUE, nil
  break
end
open_index = index
