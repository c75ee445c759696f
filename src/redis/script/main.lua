-- Runs a batch of operations, as src/redis/batch.rs writes them, and returns their replies.
--
-- KEYS: the records, then on one server the key of the batch's receipt, then keys of format 1.
-- ARGV: the batch's header, its operations, and then the policies and texts that those name.
--
-- The server runs all of a script on each call, and making a function costs as much as deciding.
-- So a line `--include NAME` stands for that file, the state is in variables instead of tables,
-- and each part defines its functions only when an operation first needs them.

--include arithmetic

local TAKE, TAKE_UP_TO, CHECK, TAKE_CHECKED, PEEK, SETTLE, RENEW, PAUSE, LOWER, RESET = 0, 1, 2, 3, 4, 5, 6, 7, 8, 9
local KEEP_RECEIPT, IMPORT, READ, SCAN = 10, 11, 12, 13
local DONE, SPENT, PAUSED, TOO_LARGE, HAS_FORMAT_1, FOREIGN_VALUE = 0, 1, 2, 3, 4, 5
-- What becomes of the record after an operation. Otherwise it is saved.
local KEEP_OPEN, DISCARD = 0, 2
local OPERATION_SIZE = 44

local now, linger, receipt_life, batch_id, key_count, is_cluster, has_log = unpack_from('<dddc8HBB', ARGV[1])
if now < 0 then
  local clock = call('TIME')
  now = clock[1] * 1e6 + clock[2]
end

-- The values that have been read whole, by their keys' indices. `false` is a missing one.
local values = has_log == 0 and call('MGET', unpack(KEYS, 1, key_count + 1 - is_cluster)) or {}

-- A batch that changes something leaves a receipt, so that if it is sent again after its reply was
-- lost, it gets the same reply and changes nothing.
local receipt_key, has_written = is_cluster == 0 and KEYS[key_count + 1], false
if receipt_key then
  local receipt = values[key_count + 1] or has_log == 1 and call('GET', receipt_key)
  if receipt and sub(receipt, 1, 8) == batch_id then
    return sub(receipt, 9)
  end
end

--include record

-- The policy in use has an `amount` for each `period`, and a `size`: a bucket's burst or capacity,
-- a log's ticks in a period (zero for exact), or a number that tells one calendar from another.
-- A record stores those as its rule. An argument goes on with the time since the caller changed to
-- the policy, and when a calendar's windows start.
local UNLIMITED, TOKEN_BUCKET, LEAKY_BUCKET, FIXED_WINDOW, ALIGNED_WINDOW = 0, 1, 2, 3, 4
local CALENDAR_WINDOW, SLIDING_WINDOW, SLICED_WINDOW, SLIDING_LOG, RULE = 5, 6, 7, 8, '<BBddd'
local policy, policy_rule, kind, is_own, amount, period, size, starts, decide

-- Each algorithm is one function on the open record, `(cost, from, latest)`. It brings the record
-- up to `now`, and finds the first time from `from` at which the cost fits behind every earlier
-- booking. If that is no later than `latest`, it books the cost. It returns:
--
--   * the largest cost that would then pass, which is negative in debt;
--   * the time until the limit is as new;
--   * that first time;
--   * for a leaky bucket that would overflow, the time at which it has room. It books nothing then.
local bucket, fixed_window, sliding_window, log
-- What the operations that are not decisions need of each, as `changes` describes.
local bucket_changes, fixed_window_changes, sliding_window_changes, log_changes
local window_at, expiry_of, counts_at
local move_to_policy, change

local operations, replies, reply_count = ARGV[2], {}, 0
local at, answered, has_check_failed, last_code = 1, 0, false, nil

while at < #operations do
  -- One take stands for `times` equal calls. A grant answers as many as its cost covers, and a
  -- refusal answers the rest.
  local code, afterwards, times, tells_more, index, policy_index, cost, argument, rest_at =
    unpack_from('<BBBBHHdd', operations, at)
  local calls = 1
  local status, taken, wait, permits, reset, number, more, found = DONE, 0, 0, 0, 0, 0, 0, nil

  -- `break` goes on to the reply.
  repeat
    -- The takes of a group are all checked first, and booked only if all would pass.
    if code == TAKE_CHECKED and has_check_failed then
      break
    elseif code >= READ then
      --include format_1_read
      break
    end

    if index ~= open_index then
      --include open
    end
    if is_cluster == 1 then
      --include cluster_receipts
    end

    if ARGV[policy_index] ~= policy then
      policy, decide, starts = ARGV[policy_index], nil, nil
      policy_rule, kind, is_own, amount, period, size = sub(policy, 1, 26), unpack_from(RULE, policy)
      if kind == CALENDAR_WINDOW then
        starts = { unpack_from('<' .. string.rep('d', (#policy - 34) / 8), policy, 35) }
        starts[#starts] = nil
      end
    end
    local is_unlimited, is_new = kind == UNLIMITED, not rule
    if is_new then
      local extra, extras = unpack_from('<HH', operations, rest_at)
      if extras > 0 and call('EXISTS', unpack(KEYS, extra, extra + extras - 1)) > 0 then
        status = HAS_FORMAT_1
        break
      end
      rule = policy_rule
    end

    local is_change = code > PEEK or rule ~= policy_rule
    if not decide or is_change or not push and (first <= last or argument > 0) then
      local old_kind = string.byte(rule)
      --include entries
      --include bucket
      --include fixed_window
      --include sliding_window
      --include log
      --include changes
      decide = kind >= SLICED_WINDOW and log or kind == SLIDING_WINDOW and sliding_window
        or kind >= FIXED_WINDOW and fixed_window or bucket
      if rule ~= policy_rule and code ~= IMPORT then
        -- Only a decision takes a key from its own policy back to the limiter's.
        move_to_policy(is_unlimited or code > PEEK and is_own == 0 and string.byte(rule, 2) == 1)
      end
    end

    if code == IMPORT then
      --include format_1_import
      break
    elseif code > PEEK then
      local grant_epoch, grant_number = unpack_from('<dd', operations, rest_at + 4)
      change(code, cost, argument, grant_epoch == epoch and grant_number or 0)
      taken, cost, number, is_unlimited = cost, 0, last, is_unlimited and kind == UNLIMITED
    elseif code == TAKE_UP_TO and cost > 1 and not is_unlimited then
      cost = paused > now and 1 or math.max(1, math.min(cost, (decide(0))))
    elseif times > 1 and paused == 0 and kind ~= LEAKY_BUCKET and not is_unlimited then
      calls = math.max(1, math.min(times - answered, math.floor(decide(0) / cost)))
      cost = cost * calls
    end

    local from, latest, start, room_at = paused > now and paused or now, now + argument, nil, nil
    if cost == 0 or is_unlimited then
      start, permits, reset = from, decide(0)
    elseif cost > (kind <= LEAKY_BUCKET and size or amount) then
      status, start, permits, reset = TOO_LARGE, now, decide(0)
    else
      permits, reset, start, room_at = decide(cost, from, code == CHECK and -1 or latest)
    end
    wait = start - now
    if cost > 0 and status == DONE then
      if start > latest or room_at then
        status, wait = from > now and PAUSED or SPENT, math.max(start - latest, room_at and room_at - now or 0)
      elseif code ~= CHECK and not is_unlimited then
        -- A bucket has entries only for reservations.
        taken, number, is_dirty = cost, (kind > LEAKY_BUCKET or wait > 0) and last or 0, true
        if tells_more == 1 and kind >= SLIDING_WINDOW and permits < amount then
          more = select(3, decide(math.max(0, permits) + 1, start, -1)) - start
        end
      end
    end

    if now + reset > needed then
      needed = now + reset
    end
    if is_unlimited then
      permits, reset = 2 ^ 64, 0
    end
    if from > now then
      permits, reset, needed = 0, math.max(reset, from - now), math.max(needed, from)
    elseif permits < 0 then
      permits = 0
    end
  until true

  if code == CHECK then
    has_check_failed = status ~= DONE or has_check_failed and last_code == CHECK
  end
  if code ~= KEEP_RECEIPT then
    reply_count, last_code = reply_count + 1, code
    local reply = pack('<BddddddI4', status, taken, wait, permits, reset, epoch or 0, number, (more + 999999) / 1e6)
    replies[reply_count] = found and reply .. found or reply
  end

  answered = answered + calls
  if answered >= times or status ~= DONE then
    at, answered = at + OPERATION_SIZE, 0
  end

  -- An operation that only looks has the record to itself, so what it has changed is dropped here.
  if afterwards ~= KEEP_OPEN and answered == 0 or not is_dirty and length == 0 then
    if is_dirty and afterwards ~= DISCARD then
      --include save
    end
    open_index, is_dirty = nil, false
  end
end

replies = table.concat(replies)
if receipt_key and has_written then
  call('SET', receipt_key, batch_id .. replies, 'PX', format('%d', receipt_life / 1000))
end
return replies
