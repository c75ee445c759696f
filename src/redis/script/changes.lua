-- The operations that are not decisions, and moving a record from one policy to another.
--
-- Each algorithm builds a table of these, given the edits that they share:
--
--   refund(permits, number)    `number` is nil if the grant has no entry that still counts
--   overdraw(permits)          takes them whether or not they are there
--   migrate(old)               restates what was used under the old policy, as of `now`

if is_change and not change then
  -- Nothing is booked further ahead than a year.
  local edits, built, min, max, floor = { YEAR = 366 * 86400 * 1e6 }, {}, math.min, math.max, math.floor

  function edits.set(number, expiry, permits, new_note)
    held = held + permits - select(2, entry(number))
    if number == last then
      count, note = permits, new_note
    else
      extend_tail(number)
      local offset = (number - tail_first) * 24
      tail = sub(tail, 1, offset) .. pack('<ddd', expiry, permits, new_note) .. sub(tail, offset + 25)
    end
  end

  -- Removes the newest entries for as long as they are empty, and returns the sum of their notes.
  function edits.pop_empty()
    local notes, number, expiry, permits, own_note = 0, last, time, count, note
    while number >= first and permits == 0 do
      notes, number = notes + own_note, number - 1
      if number >= first then
        extend_tail(number < tail_first and max(first, 2 * number - last) or number)
        expiry, permits, own_note = entry(number)
      end
    end
    tail = sub(tail, 1, max(0, number - tail_first) * 24)
    last, time, count, note = number, expiry, permits, own_note
    return notes
  end

  -- Removes every entry. The next one gets this number.
  function edits.restart(number)
    first, last, held, tail, tail_first = number, number - 1, 0, '', number
  end

  -- The changes that windows and logs have in common.
  function edits.for_windows()
    local changes = {}

    -- How long a permit that is older than a new, shorter period still counts. It lets a change
    -- that is undone at once forget nothing.
    function changes.grace()
      return min(floor(period / 8), 1e5)
    end

    function changes.refund(permits, number)
      if number then
        local expiry, taken, own_note = entry(number)
        edits.set(number, expiry, max(0, taken - permits), own_note)
        edits.pop_empty()
        while first < last and select(2, entry(first)) == 0 do
          first = first + 1
          oldest = entry(first)
        end
      end
    end

    -- Books them as if they were used as fast as the policy allows: what is there now, then whole
    -- allowances, of which only the last needs writing down, then the rest.
    function changes.overdraw(permits)
      local function book(cost, periods)
        if cost > 0 then
          local from = select(3, decide(cost, now, -1))
          from = changes.after_periods and changes.after_periods(from, periods) or from + periods * period
          decide(cost, min(from, now + edits.YEAR), now + 2 * edits.YEAR)
        end
      end
      local at_once = max(0, min(permits, (decide(0))))
      local left = permits - at_once
      book(at_once, 0)
      book(left >= amount and amount or 0, floor(left / amount) - 1)
      book(left % amount, 0)
    end

    return changes
  end

  -- Makes a rule the policy in use, and returns its changes.
  local function use(text)
    kind, is_own, amount, period, size = unpack_from(RULE, text)
    local build = bucket_changes
    decide = bucket
    if kind >= SLICED_WINDOW then
      decide, build = log, log_changes
    elseif kind == SLIDING_WINDOW then
      decide, build = sliding_window, sliding_window_changes
    elseif kind >= FIXED_WINDOW then
      decide, build = fixed_window, fixed_window_changes
    end
    built[build] = built[build] or build(edits)
    return built[build]
  end

  -- Forgets what was used. Earlier grants then name no entry.
  local function start_afresh()
    edits.restart(1)
    debt, parts, epoch = 0, 0, max(now, epoch + 1)
  end

  -- Books permits in a window or a log now, even if they do not fit.
  local function force(permits)
    local real_amount = amount
    amount = math.huge
    decide(permits, now, math.huge)
    amount = real_amount
  end

  -- Moves the record to the operation's policy, as of when the caller changed to that. Or, if the
  -- record is to keep its rule, makes that the policy in use.
  function move_to_policy(keeps_rule)
    local real_now, new_starts = now, starts
    starts = nil
    use(rule)
    if keeps_rule then
      policy = nil
      return
    end
    -- A key that has its own policy keeps it until this call.
    if is_own == 0 then
      now = min(now, max(now - unpack_from('<d', policy, 27), written))
    end
    local old, permits, reset = { kind = kind, amount = amount, period = period, size = size }, decide(0)
    local changes = use(policy)
    starts = new_starts
    if old.kind == kind then
      changes.migrate(old)
    else
      -- What another algorithm has used counts as just taken.
      local used = old.kind <= LEAKY_BUCKET and math.ceil(debt + parts / old.period) or old.amount - permits
      start_afresh()
      if kind <= LEAKY_BUCKET then
        changes.overdraw(min(used, size + multiply_divide(reset, amount, period)))
      else
        force(used)
      end
    end
    now, rule, is_dirty, is_reshaped = real_now, policy_rule, true, true
  end

  function change(operation, grant_cost, figure, number)
    local changes, left = use(rule), decide(0)
    if operation == PAUSE then
      paused = max(paused, now + figure)
    elseif operation == RESET then
      start_afresh()
      -- The record keeps its expiry, up to a year, so that format 1's state is not imported again.
      paused, needed, expires = 0, min(expires - EXPIRY_SLACK, now + edits.YEAR), 0
    elseif operation == LOWER then
      if left > figure and kind ~= LEAKY_BUCKET and kind ~= UNLIMITED then
        changes.overdraw(left - figure)
      end
    elseif figure > grant_cost then
      -- The remainder of a larger number is not exact, and could be more than ever fits.
      changes.overdraw(kind == UNLIMITED and 0 or min(figure - grant_cost, 2 ^ 52))
    else
      changes.refund(grant_cost - figure, first <= number and number <= last and number > 0 and number or nil)
      if operation == RENEW then
        force(grant_cost)
      end
    end
    is_dirty, is_reshaped = true, true
  end
end
