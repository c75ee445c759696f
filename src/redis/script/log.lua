-- The sliding log, and the sliced window, which is a log whose ticks are slices, as in
-- src/algorithm/log.rs.
--
-- Calls in one tick share an entry. Its note is the time from which the first of them could start.
local function log(policy)
  local amount, period, ticks, is_sliced = policy.amount, policy.period, policy.size, policy.kind == SLICED_WINDOW
  local algorithm = { advance = drop_expired }

  -- When permits that are used at `start` come back.
  local function expiry_of(start)
    if ticks == 0 then
      return start + period
    end
    local into = start % period
    local tick, inside = multiply_divide(into, ticks, period)
    tick = (is_sliced or inside > 0) and tick + 1 or tick
    return start - into + period + multiply_divide_up(tick, period, ticks)
  end

  -- Nobody overtakes a reservation.
  local function is_booked_after(moment)
    return first <= last and note > moment and time > expiry_of(moment)
  end

  function algorithm.remaining()
    return note > now and is_booked_after(now) and 0 or amount - held, first <= last and time - now or 0
  end

  function algorithm.start(cost, from)
    local start, number, excess = note > from and is_booked_after(from) and note or from, first, held + cost - amount
    -- The call waits for the oldest entry whose expiry makes room.
    while excess > 0 do
      local expiry, permits = entry(number)
      start, number, excess = max(start, expiry), number + 1, excess - permits
    end
    return start
  end

  function algorithm.book(cost, start)
    local expiry = expiry_of(start)
    if first <= last and expiry <= time then
      count, held = count + cost, held + cost
    else
      push(expiry, cost, start)
    end
    return last
  end

  function algorithm.changes()
    local changes = window_changes(algorithm, policy)

    -- Each permit is held for the new period from the time that it was used.
    function changes.migrate(old)
      if first > last or old.period == period and old.size == ticks then
        return
      end
      extend_tail(first)
      local migrated, expiry = {}, 0
      for number = first, last do
        local old_expiry, permits, start = entry(number)
        local latest = min(old_expiry - old.period - (is_sliced and 1 or 0), max(start, now))
        expiry = max(expiry, expiry_of(latest), min(old_expiry, now + changes.grace))
        migrated[number - first + 1] = number < last and pack('<ddd', expiry, permits, start) or nil
      end
      tail, tail_first, time = table.concat(migrated), first, expiry
      oldest = entry(first)
    end

    return changes
  end

  return algorithm
end
