-- The sliding log, and the sliced window, which is a log whose ticks are slices, as in
-- src/algorithm/log.rs.
--
-- Calls in one tick share an entry. Its note is the time from which the first of them could start.

if not log and (kind >= SLICED_WINDOW or old_kind >= SLICED_WINDOW) then
  -- When permits that are used at `start` come back.
  function expiry_of(start)
    if size == 0 then
      return start + period
    end
    local into = start % period
    local tick, _, next_tick = multiply_divide(into, size, period)
    local _, _, tick_start = multiply_divide(kind == SLICED_WINDOW and tick + 1 or next_tick, period, size)
    return start - into + period + tick_start
  end

  function log(cost, from, latest)
    written = now
    if oldest <= now then
      drop_expired()
    end
    local start
    if cost > 0 then
      -- Nobody overtakes a reservation.
      start = note > from and first <= last and time > expiry_of(from) and note or from
      -- The call waits for the oldest entry whose expiry makes room.
      local number, excess = first, held + cost - amount
      while excess > 0 do
        local expiry, permits = entry(number)
        start, number, excess = expiry > start and expiry or start, number + 1, excess - permits
      end
      if start <= latest then
        push(expiry_of(start), cost, start)
      end
    end
    if first > last then
      return amount, 0, start
    end
    return note > now and time > expiry_of(now) and 0 or amount - held, time - now, start
  end
end

if is_change and not log_changes and log then
  function log_changes(edits)
    local changes, min, max = edits.for_windows(), math.min, math.max

    -- Each permit is held for the new period from the time that it was used.
    function changes.migrate(old)
      if first > last or old.period == period and old.size == size then
        return
      end
      extend_tail(first)
      local migrated, expiry, soon = {}, 0, now + changes.grace()
      for number = first, last do
        local old_expiry, permits, start = entry(number)
        local latest = min(old_expiry - old.period - (kind == SLICED_WINDOW and 1 or 0), max(start, now))
        expiry = max(expiry, expiry_of(latest), min(old_expiry, soon))
        migrated[number - first + 1] = number < last and pack('<ddd', expiry, permits, start) or nil
      end
      tail, tail_first, time = table.concat(migrated), first, expiry
      oldest = entry(first)
    end

    return changes
  end
end
