-- The fixed, aligned and calendar windows, as in src/algorithm/fixed_window.rs.
--
-- Each window that holds permits has an entry, which expires at its end. The note is its opening.
local function fixed_window(policy)
  local amount, period, starts = policy.amount, policy.period, policy.starts
  local algorithm = {}

  -- The opening and the end of the window that a call at `moment` would open.
  --
  -- A server has no time zones, so the caller lists when a calendar's windows start. Beyond that
  -- list they are taken to be a period long, until `advance` learns better.
  local function window_at(moment)
    local origin = policy.kind == FIXED_WINDOW and moment or 0
    if starts then
      for index = 2, #starts do
        if starts[index - 1] <= moment and moment < starts[index] then
          return starts[index - 1], starts[index]
        end
      end
      origin = moment < starts[1] and starts[1] or starts[#starts]
    elseif policy.kind == CALENDAR_WINDOW then
      origin = time
    end
    local opening = moment - (moment - origin) % period
    return opening, opening + period
  end

  function algorithm.after_periods(moment, periods)
    if not starts or periods == 0 then
      return moment + periods * period
    end
    for _ = 1, min(periods, 367) do
      moment = select(2, window_at(moment))
    end
    return moment
  end

  function algorithm.advance()
    if starts and first <= last and note >= starts[1] and time <= starts[#starts] then
      note, time = window_at((note + time) / 2)
      oldest = first == last and time or oldest
    end
    drop_expired()
  end

  function algorithm.remaining()
    if first > last then
      return amount, 0
    end
    return note > now and 0 or amount - count, time - now
  end

  function algorithm.start(cost, from)
    if first > last then
      return from
    end
    local start = count + cost > amount and time or note
    return start > from and start or from
  end

  function algorithm.book(cost, start)
    if first <= last and start < time then
      count, held = count + cost, held + cost
    else
      local opening, ending = window_at(start)
      push(ending, cost, opening)
    end
    return last
  end

  function algorithm.changes()
    local changes, edits = window_changes(algorithm, policy)

    -- A window that a call opened keeps its opening. Under a shorter period it lasts for as many
    -- periods as its count fills.
    local function end_after_change(old)
      local opening = time - old.period * max(1, ceil(count / old.amount))
      if period > old.period then
        return max(time, opening + period)
      end
      return min(time, max(opening + period * max(1, ceil(count / amount)), now + changes.grace))
    end

    function changes.migrate(old)
      if first > last or old.period == period and old.size == policy.size then
        return
      end
      local opening, ending = window_at(max(note, now))
      if policy.kind == FIXED_WINDOW then
        ending = min(end_after_change(old), now + YEAR + period)
        opening = ending - period
      end
      -- The windows on the way to a reserved one may fall in the same new one.
      local on_the_way = note > now and count <= old.amount and ceil((note - now) / old.period) or 0
      local used = count + on_the_way * old.amount
      edits.restart(last)
      push(ending, used, opening)
    end

    return changes
  end

  return algorithm
end
