-- The sliding window by weight, as in src/algorithm/sliding_window.rs.
--
-- Each window that holds permits has an entry, which expires at the end of the window after it.
local function sliding_window(policy)
  local amount, period = policy.amount, policy.period
  local algorithm = { advance = drop_expired }

  -- The opening of the window at `moment`, or of a later one that is reserved, the count of the
  -- window before that, and its own count.
  local function counts(moment, length)
    local opening, newest = moment - moment % length, time - 2 * length
    if first > last or newest + length < opening then
      return opening, 0, 0
    elseif newest < opening then
      return opening, count, 0
    elseif first < last then
      local expiry, previous = entry(last - 1)
      return newest, expiry + length == time and previous or 0, count
    end
    return newest, 0, count
  end

  function algorithm.remaining()
    local opening, previous, current = counts(now, period)
    local reset = first <= last and time - now or 0
    if opening > now then
      return 0, reset
    end
    return amount - current - multiply_divide_up(previous, opening + period - now, period), reset
  end

  function algorithm.start(cost, from)
    local opening, previous, current = counts(from, period)
    -- Moves on, twice at most, while the call would not fit in a window's last microsecond.
    while (amount - current - cost) * period < previous do
      opening, previous, current = opening + period, current, 0
    end
    local room = amount - current - cost
    local start = room >= previous and opening or opening + period - multiply_divide(room, period, previous)
    return start > from and start or from
  end

  function algorithm.book(cost, start)
    local expiry = start - start % period + 2 * period
    if first <= last and expiry <= time then
      count, held = count + cost, held + cost
    else
      push(expiry, cost, 0)
    end
    return last
  end

  function algorithm.changes()
    local changes, edits = window_changes(algorithm, policy)

    -- Under another period the current count stays current, and the previous one is scaled so
    -- that it weighs now what it did.
    function changes.migrate(old)
      if first > last or old.period == period then
        return
      end
      local was, previous, current = counts(now, old.period)
      local moment = min(max(was, now), now + YEAR)
      local opening = moment - moment % period
      local weight = multiply_divide_up(previous, min(was + old.period - now, old.period), old.period)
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

  return algorithm
end
