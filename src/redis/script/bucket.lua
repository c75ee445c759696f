-- The token bucket and the leaky bucket, as in src/algorithm/bucket.rs. A record that has never
-- had a rate is kept as an empty bucket.
--
-- As of `written`, the bucket is short of `debt` permits and `parts` more. A permit is `period`
-- parts, and `amount` parts are paid off each microsecond.
--
-- Each reservation that is still ahead has an entry, whose note is the permits that were given
-- back but cannot return while later reservations keep their times.

if not bucket and (kind <= LEAKY_BUCKET or old_kind <= LEAKY_BUCKET) then
  -- How long it takes to pay off that many permits and the parts.
  local function time_for(permits)
    if permits < 0 then
      return 0
    end
    local whole, rest = multiply_divide(permits, period, amount)
    rest = rest + parts
    return whole + (rest + -rest % amount) / amount
  end

  function bucket(cost, from, latest)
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
    written = now
    if first <= last then
      drop_expired()
    end

    local is_leaky, start, room_at = kind == LEAKY_BUCKET, nil, nil
    -- One call passes when a pause ends, and the rest follow at the rate. So after a booking the
    -- debt is at least that of a bucket that was empty then.
    local least, least_parts
    if paused > 0 then
      least, least_parts = multiply_divide(paused - now, amount, period)
      least = is_leaky and least or least + size
      if paused <= now and (debt > least or debt == least and parts >= least_parts) then
        paused, least, is_reshaped = 0, nil, true
      elseif not is_leaky then
        needed = math.max(needed, paused + time_for(size))
      end
    end

    if cost > 0 then
      start = debt + cost < size and now or now + time_for(debt + cost - size)
      if is_leaky then
        start, room_at = now + time_for(debt), start > from and start or nil
      end
      start = start > from and start or from
      if start <= latest and not room_at then
        local for_pause = 0
        debt = debt + cost
        if least then
          least = is_leaky and least + cost or least
          if debt < least or debt == least and parts < least_parts then
            for_pause = least - debt - (least_parts < parts and 1 or 0)
            debt, parts, is_reshaped = least, least_parts, true
          end
        end
        if start > now then
          push(first <= last and time > start and time or start, cost, for_pause)
        end
      end
    end
    local missing = parts > 0 and debt + 1 or debt
    return is_leaky and missing > 0 and 0 or size - missing, time_for(debt), start, room_at
  end
end

if is_change and not bucket_changes and bucket then
  function bucket_changes(edits)
    local changes, min, floor, YEAR = {}, math.min, math.floor, edits.YEAR

    -- Keeps the debt to what can be booked ahead, or to `least` if that is more.
    local function cap_debt(least)
      local most = math.max(least, min(size + multiply_divide(YEAR, amount, period), 2 ^ 52))
      if debt >= most then
        debt, parts = most, 0
      end
    end

    -- How many of `permits` can come back while the entries after `number` keep their times. The
    -- debt must cover each of those until it starts, or the bucket would give its permits twice.
    local function returnable(permits, number)
      local pending, most = 0, permits
      for later = last, number + 1, -1 do
        extend_tail(later < tail_first and math.max(number + 1, later - 128) or later)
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
        edits.set(number or first, start, number and math.max(0, taken - permits) or taken, owed + permits - back)
        back = back + edits.pop_empty()
      end
      debt = debt - back
      if debt < 0 then
        debt, parts = 0, 0
      end
    end

    function changes.overdraw(permits)
      debt = debt + permits
      cap_debt(debt - permits + 1)
    end

    -- Debt is kept in permits, as far as the slower policy pays that off within both policies'
    -- refill times. Debt beyond that is kept as a time.
    function changes.migrate(old)
      local slow, fast = old, { amount = amount, period = period, size = size }
      if amount / period < old.amount / old.period then
        slow, fast = fast, old
      end
      local refill = kind == LEAKY_BUCKET and min(slow.size, slow.amount + 0.5) or slow.size
      -- The rates are per nanosecond, so that this rounds as it does in src/algorithm/bucket.rs.
      local slow_rate, fast_rate = slow.amount / (slow.period * 1000), fast.amount / (fast.period * 1000)
      local in_permits = floor(refill / (1 - slow_rate / fast_rate))
      if debt < in_permits then
        parts = select(3, multiply_divide(parts, period, old.period))
      else
        local whole, rest = multiply_divide(debt - in_permits, old.period, old.amount)
        local fraction = select(3, multiply_divide((rest + parts) % old.amount, amount, old.amount))
        debt, parts = multiply_divide(min(whole + floor((rest + parts) / old.amount), YEAR), amount, period)
        debt, parts = debt + in_permits, parts + fraction
      end
      debt, parts = debt + floor(parts / period), parts % period
      cap_debt(0)
    end

    return changes
  end
end
