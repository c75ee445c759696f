-- The sliding window by weight, as in src/algorithm/sliding_window.rs.
--
-- Each window that holds permits has an entry, which expires at the end of the window after it.

if not sliding_window and (kind == SLIDING_WINDOW or old_kind == SLIDING_WINDOW) then
  -- The opening of the window at `moment`, or of a later one that is reserved, the count of the
  -- window before that, and its own count.
  function counts_at(moment, window)
    local opening, newest = moment - moment % window, time - 2 * window
    if first > last or newest + window < opening then
      return opening, 0, 0
    elseif newest < opening then
      return opening, count, 0
    elseif first < last then
      local expiry, previous = entry(last - 1)
      return newest, expiry + window == time and previous or 0, count
    end
    return newest, 0, count
  end

  function sliding_window(cost, from, latest)
    written = now
    if oldest <= now then
      drop_expired()
    end
    local start
    if cost > 0 then
      local opening, previous, current = counts_at(from, period)
      -- Moves on, twice at most, while the call would not fit in a window's last microsecond.
      while (amount - current - cost) * period < previous do
        opening, previous, current = opening + period, current, 0
      end
      local room = amount - current - cost
      start = room >= previous and opening or opening + period - multiply_divide(room, period, previous)
      start = start > from and start or from
      if start <= latest then
        push(opening + 2 * period, cost, 0)
      end
    end
    local opening, previous, current = counts_at(now, period)
    local _, _, weight = multiply_divide(previous, opening + period - now, period)
    return opening > now and 0 or amount - current - weight, first <= last and time - now or 0, start
  end
end

if is_change and not sliding_window_changes and sliding_window then
  function sliding_window_changes(edits)
    local changes, min = edits.for_windows(), math.min

    -- Under another period the current count stays current, and the previous one is scaled so
    -- that it weighs now what it did.
    function changes.migrate(old)
      if first > last or old.period == period then
        return
      end
      local was, previous, current = counts_at(now, old.period)
      local moment = min(math.max(was, now), now + edits.YEAR)
      local opening = moment - moment % period
      local _, _, weight = multiply_divide(previous, min(was + old.period - now, old.period), old.period)
      edits.restart(current > 0 and last - 1 or last)
      push(opening + period, min(multiply_divide(weight, period, min(opening + period - now, period)), 2 ^ 50), 0)
      -- The windows on the way to a reserved one count in the current one.
      current = current + (was - (now - now % old.period)) / old.period * old.amount
      if current > 0 then
        push(opening + 2 * period, current, 0)
      end
    end

    return changes
  end
end
