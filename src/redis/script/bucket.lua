-- The token bucket and the leaky bucket, as in src/algorithm/bucket.rs.
--
-- As of `written`, the bucket is short of `debt` permits and `parts` more. A permit is `period`
-- parts, and `amount` parts are paid off each microsecond.
--
-- Each reservation that is still ahead has an entry, whose note is the permits that were given
-- back but cannot return while later reservations keep their times.
local function bucket(policy)
  local amount, period, burst, is_leaky = policy.amount, policy.period, policy.size, policy.kind == LEAKY_BUCKET
  -- The debt up to which a booking starts at once.
  local tolerance = is_leaky and 0 or burst
  local algorithm = {}

  -- How long it takes to pay off that many permits and the parts.
  local function time_for(permits)
    if permits < 0 then
      return 0
    end
    local whole, rest = multiply_divide(permits, period, amount)
    return whole + ceil((rest + parts) / amount)
  end

  local function exceeds(permits, more_parts)
    return debt > permits or debt == permits and parts >= more_parts
  end

  -- The debt of a bucket that has nothing to give at the end of its pause.
  local function debt_after_pause()
    local permits, more_parts = multiply_divide(paused - now, amount, period)
    return tolerance + permits, more_parts
  end

  function algorithm.advance()
    if written ~= now and (debt > 0 or parts > 0) then
      local permits, paid_parts = multiply_divide(now - written, amount, period)
      debt, parts = debt - permits, parts - paid_parts
      if parts < 0 then
        debt, parts = debt - 1, parts + period
      end
      if debt < 0 then
        debt, parts = 0, 0
      end
    end
    if first <= last then
      drop_expired()
    end
    if paused > 0 then
      if paused <= now and exceeds(debt_after_pause()) then
        paused = 0
      elseif not is_leaky then
        needed = paused + multiply_divide_up(burst, period, amount)
      end
    end
  end

  function algorithm.remaining()
    local missing = parts > 0 and debt + 1 or debt
    return is_leaky and missing > 0 and 0 or burst - missing, time_for(debt)
  end

  function algorithm.start(cost, from)
    local room_at = debt + cost < burst and now or now + time_for(debt + cost - burst)
    if is_leaky then
      return max(from, now + time_for(debt)), room_at > from and room_at or now
    end
    return room_at > from and room_at or from
  end

  function algorithm.book(cost, start)
    local for_pause = 0
    if paused > 0 then
      -- One call passes when a pause ends, and the rest follow at the rate.
      local permits, more_parts = debt_after_pause()
      permits = is_leaky and permits or permits - cost
      if not exceeds(permits, more_parts) then
        for_pause = permits - debt - (more_parts < parts and 1 or 0)
        debt, parts = permits, more_parts
      end
    end
    debt = debt + cost
    if start > now then
      push(first <= last and max(time, start) or start, cost, for_pause)
      return last
    end
  end

  function algorithm.changes()
    local changes, edits = {}, entry_edits()

    local function cap_debt(most)
      if debt >= most then
        debt, parts = most, 0
      end
    end
    local most_debt = min(burst + multiply_divide(YEAR, amount, period), 2 ^ 52)

    -- How many of `permits` can come back while the entries after `number` keep their times. The
    -- debt must cover each of those until it starts, or the bucket would give its permits twice.
    local function returnable(permits, number)
      local pending, most = 0, permits
      extend_tail(max(number + 1, last - 128))
      for later = last, number + 1, -1 do
        local start, taken, owed = entry(later)
        pending = pending + taken + owed
        if taken > 0 then
          -- The start was rounded up, by less than a microsecond.
          local until_start, more_parts = multiply_divide(start - now - 1, amount, period)
          most = min(most, debt - pending - until_start - (more_parts >= parts and 1 or 0))
        end
        -- A long queue is not walked to its end, since that would hold the server up.
        if most <= 0 or last - later >= 128 and pending >= permits then
          return 0
        end
      end
      return most
    end

    function changes.refund(permits, number)
      local back = returnable(permits, number or first - 1)
      if first <= last then
        local start, taken, owed = entry(number or first)
        edits.set(number or first, start, number and max(0, taken - permits) or taken, owed + permits - back)
        back = back + edits.pop_empty()
      end
      debt = debt - back
      if debt < 0 then
        debt, parts = 0, 0
      end
    end

    function changes.overdraw(permits)
      local most = max(most_debt, debt + 1)
      debt = debt + permits
      cap_debt(most)
    end

    -- Debt is kept in permits, as far as the slower policy pays that off within both policies'
    -- refill times. Debt beyond that is kept as a time.
    function changes.migrate(old)
      local slow, fast = old, policy
      if amount / period < old.amount / old.period then
        slow, fast = policy, old
      end
      local refill = is_leaky and min(slow.size, slow.amount + 0.5) or slow.size
      local in_permits = floor(refill / (1 - (slow.amount / slow.period) / (fast.amount / fast.period)))
      if debt < in_permits then
        parts = multiply_divide_up(parts, period, old.period)
      else
        local whole, rest = multiply_divide(debt - in_permits, old.period, old.amount)
        local fraction = multiply_divide_up((rest + parts) % old.amount, amount, old.amount)
        whole = whole + floor((rest + parts) / old.amount)
        debt, parts = multiply_divide(min(whole, YEAR), amount, period)
        debt, parts = debt + in_permits, parts + fraction
      end
      debt, parts = debt + floor(parts / period), parts % period
      cap_debt(most_debt)
    end

    return changes
  end

  return algorithm
end
