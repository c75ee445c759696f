-- A cluster refuses a call on several keys while their slot is being moved. So there a batch has
-- one key, whose record holds the last few receipts, newest first.

if at == 1 or code == KEEP_RECEIPT then
  local from, kept, kept_size = 1, 0, 0
  while from < #receipts do
    local id, expiry, earlier, next_from = unpack_from('<c8dI4c0', receipts, from)
    if id == batch_id then
      return earlier
    elseif expiry > now and kept < 7 and next_from < 2048 then
      kept, kept_size = kept + 1, next_from - 1
    end
    from = next_from
  end
  if code == KEEP_RECEIPT then
    if is_dirty or has_written then
      local all = table.concat(replies)
      receipts = pack('<c8dI4c0', batch_id, now + receipt_life, #all, all) .. sub(receipts, 1, kept_size)
      needed, is_dirty, is_reshaped = math.max(needed, now + receipt_life - EXPIRY_SLACK), true, true
    end
    break
  end
end
