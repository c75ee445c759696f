-- What every algorithm provides. Each is a function that builds a table of these for one policy,
-- so that a call pays only for the algorithms that it uses. They act on the open record.
--
--   advance()                    brings the record up to `now`
--   remaining()                  the largest cost that passes, which is negative in debt, and the
--                                time until the limit is as new
--   start(cost, from)            the first time from `from` at which the cost fits behind every
--                                earlier booking; for a leaky bucket also when it has room
--   book(cost, start)            takes it, and returns the number of its entry
--   changes()                    builds the rest, which a decision does not need:
--     refund(permits, number)    `number` is nil if the grant has no entry that still counts
--     overdraw(permits)          takes them whether or not they are there
--     migrate(old)               restates what was used under the old policy, as of `now`
--
-- A policy has an `amount` for each `period`, and a `size`: a bucket's burst or capacity, a log's
-- ticks in a period (zero for exact), or a number that tells one calendar from another.

local UNLIMITED, TOKEN_BUCKET, LEAKY_BUCKET, FIXED_WINDOW, ALIGNED_WINDOW = 0, 1, 2, 3, 4
local CALENDAR_WINDOW, SLIDING_WINDOW, SLICED_WINDOW, SLIDING_LOG = 5, 6, 7, 8

-- The changes that windows and logs share.
local function window_changes(algorithm, policy)
  local changes, edits = {}, entry_edits()

  -- How long a permit that is older than a new, shorter period still counts. It lets a change
  -- that is undone at once forget nothing.
  changes.grace = min(floor(policy.period / 8), 1e5)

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
      local from = algorithm.start(cost, now)
      from = algorithm.after_periods and algorithm.after_periods(from, periods) or from + periods * policy.period
      local start = algorithm.start(cost, min(from, now + YEAR))
      if cost > 0 and start <= now + 2 * YEAR then
        algorithm.book(cost, start)
      end
    end
    local at_once = max(0, min(permits, (algorithm.remaining())))
    local left = permits - at_once
    book(at_once, 0)
    if left >= policy.amount then
      book(policy.amount, floor(left / policy.amount) - 1)
    end
    book(left % policy.amount, 0)
  end

  return changes, edits
end
