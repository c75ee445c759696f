-- Writes the open record, or as little of it as has changed.

local key, is_due = KEYS[open_index], needed > expires or expires <= now
values[open_index], has_written = nil, true
if not is_reshaped and not is_due then
  local offset = length == FOOTER_SIZE and '107' or format('%d', length - 40)
  call('SETRANGE', key, offset, pack('<ddddd', written, debt, parts, held, count))
else
  if is_due then
    expires = (needed > now and needed or now) + EXPIRY_SLACK
  end
  if first > last then
    tail, tail_first = '', first
  elseif first - base > last - first then
    -- More than half has expired, so the value is written anew without that.
    extend_tail(first)
  end
  local is_whole = tail_first <= first
  if is_whole then
    tail, base = first > tail_first and sub(tail, (first - tail_first) * 24 + 1) or tail, first
  end
  -- A value cannot be made shorter in place.
  local offset = is_whole and 0 or (tail_first - base) * 24
  local unpadded = offset + #tail + #receipts + FOOTER_SIZE
  local is_replaced, padding = is_whole and (is_due or unpadded < length), ''
  if unpadded < length and not is_whole then
    padding = string.rep('\0', length - unpadded)
  end
  local value = pack(FOOTER, rule, paused, epoch, expires, base, first, last, oldest, time, note,
    unpadded + #padding, #receipts, FORMAT, written, debt, parts, held, count)
  if unpadded > FOOTER_SIZE then
    value = tail .. padding .. receipts .. value
  end
  local life = (is_due or is_replaced) and format('%d', (expires - now) / 1000 + linger)
  if is_replaced then
    call('SET', key, value, 'PX', life)
  else
    call('SETRANGE', key, format('%d', offset), value)
    if is_due then
      call('PEXPIRE', key, life)
    end
  end
end
