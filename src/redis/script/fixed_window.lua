-- The fixed, aligned and calendar windows, as in src/algorithm/fixed_window.rs.
--
-- Each window that holds permits has an entry, which expires at its end. The note is its opening.

if not fixed_window and (kind >= FIXED_WINDOW and kind <= CALENDAR_WINDOW
  or old_kind >= FIXED_WINDOW and old_kind <= CALENDAR_WINDOW) then
  -- The opening and the end of the window that a call at `moment` would open.
  --
  -- A server has no time zones, so the caller lists when a calendar's windows start. Beyond that
  -- list they are taken to be a period long, until a later call's list corrects them.
  function window_at(moment)
    local origin = kind == FIXED_WINDOW and moment or 0
    if starts then
      for next_window = 2, #starts do
        if moment < starts[next_window] and moment >= starts[1] then
          return starts[next_window - 1], starts[next_window]
        end
      end
      origin = moment < starts[1] and starts[1] or starts[#starts]
    elseif kind == CALENDAR_WINDOW then
      origin = time
    end
    local opening = moment - (moment - origin) % period
    return opening, opening + period
  end

  function fixed_window(cost, from, latest)
    if starts and first <= last and note >= starts[1] and time <= starts[#starts] then
      note, time = window_at((note + time) / 2)
      oldest = first == last and time or oldest
    end
    written = now
    if oldest <= now then
      drop_expired()
    end
    local start = from
    if cost > 0 then
      if first <= last then
        start = count + cost > amount and time or note
        start = start > from and start or from
      end
      if start <= latest and first <= last and start < time then
        push(time, cost, note)
      elseif start <= latest then
        local opening, ending = window_at(start)
        push(ending, cost, opening)
      end
    end
    if first > last then
      return amount, 0, start
    end
    return note > now and 0 or amount - count, time - now, start
  end
end

if is_change and not fixed_window_changes and fixed_window then
  function fixed_window_changes(edits)
    local changes, min, max, ceil = edits.for_windows(), math.min, math.max, math.ceil

    function changes.after_periods(moment, periods)
      if not starts then
        return moment + periods * period
      end
      for _ = 1, min(periods, 367) do
        moment = select(2, window_at(moment))
      end
      return moment
    end

    -- A window that a call opened keeps its opening. Under a shorter period it lasts for as many
    -- periods as its count fills.
    local function end_after_change(old)
      local opening = time - old.period * max(1, ceil(count / old.amount))
      if period > old.period then
        return max(time, opening + period)
      end
      return min(time, max(opening + period * max(1, ceil(count / amount)), now + changes.grace()))
    end

    function changes.migrate(old)
      if first > last or old.period == period and old.size == size then
        return
      end
      local opening, ending = window_at(max(note, now))
      if kind == FIXED_WINDOW then
        ending = min(end_after_change(old), now + edits.YEAR + period)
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
end
