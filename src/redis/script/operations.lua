-- Runs a batch of operations, as src/redis/script.rs writes them, and returns a reply for each.
--
-- KEYS: the records, then on one server the key of the batch's receipt, then keys of format 1.
-- ARGV: the batch's header, its operations, and then the policies and texts that those name.

local TAKE, TAKE_UP_TO, PEEK, SETTLE, RENEW, PAUSE, LOWER, RESET, IMPORT, READ, SCAN = 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10
local DONE, SPENT, PAUSED, TOO_LARGE, HAS_FORMAT_1, FOREIGN_VALUE = 0, 1, 2, 3, 4, 5
local OPERATION, REPLY = '<BHHHHHdddd', '<Bdddddd'

-- The reply to an operation that has run on the open record.
local function reply(policy, is_unlimited, status, cost, wait, number)
  local permits, reset = policy.algorithm.remaining()
  local until_new = now + reset
  if paused > until_new then
    until_new = paused
  end
  if until_new > needed then
    needed = until_new
  end
  if is_unlimited then
    permits, until_new = 2 ^ 64, max(now, paused)
  end
  if permits < 0 or paused > now then
    permits = 0
  end
  return pack(REPLY, status, cost, wait, permits, until_new - now, epoch, number or 0), status
end

local function decide(policy, is_unlimited, cost, patience, should_book)
  local from = paused > now and paused or now
  local start, room_at, number = from, nil, nil
  if cost == 0 then
    return reply(policy, is_unlimited, DONE, 0, from - now)
  elseif not is_unlimited then
    if cost > policy.max_cost then
      return reply(policy, false, TOO_LARGE, 0, 0)
    end
    start, room_at = policy.algorithm.start(cost, from)
  end
  local wait = start - now - patience
  if room_at and room_at - now > wait then
    wait = room_at - now
  end
  if wait > 0 then
    return reply(policy, is_unlimited, from > now and PAUSED or SPENT, 0, wait)
  end
  if should_book and not is_unlimited then
    number, is_dirty = policy.algorithm.book(cost, start), true
    if paused <= now then
      paused = 0
    end
  end
  return reply(policy, is_unlimited, DONE, cost, start - now, number)
end

-- Every operation on a record that is not a decision.
local function change(policy, is_unlimited, code, cost, argument, grant_epoch, number)
  local algorithm, changes, booked = policy.algorithm, changes_of(policy), nil
  if code == PAUSE then
    paused = max(paused, now + argument)
    algorithm.advance()
  elseif code == RESET then
    start_afresh()
    -- The record stays for a while, so that format 1's state is not imported again.
    paused, needed = 0, min(expires - EXPIRY_SLACK, now + 2 * max(policy.period, policy.period * policy.size / policy.amount))
    expires = 0
  elseif code == LOWER then
    local excess = algorithm.remaining() - argument
    if excess > 0 and policy.kind ~= LEAKY_BUCKET and not is_unlimited then
      changes.overdraw(excess)
    end
  elseif argument > cost then
    changes.overdraw(argument - cost)
  else
    changes.refund(cost - argument, grant_epoch == epoch and first <= number and number <= last and number or nil)
    if code == RENEW then
      booked = algorithm.book(cost, now)
    end
  end
  is_dirty = true
  return reply(policy, is_unlimited, DONE, cost, max(0, paused - now), booked)
end

local function migration_step(code, index, policy_index, text, cost, argument)
  local steps = format_1()
  if code == IMPORT then
    if not open(index) then
      return pack(REPLY, FOREIGN_VALUE, 0, 0, 0, 0, 0, 0)
    elseif not rule then
      local policy = policy_of(ARGV[policy_index])
      steps.import(policy, text, cost)
      rule, needed, is_dirty = policy.rule, now + argument, true
    end
    return pack(REPLY, DONE, 0, 0, 0, 0, 0, 0)
  end
  local figure, found
  if code == SCAN then
    figure, found = steps.scan(argument, text)
  else
    figure, found = steps.read(KEYS[index])
  end
  return pack(REPLY, figure < 0 and SPENT or DONE, #found, figure, 0, 0, 0, 0) .. found
end

local function run(should_book, code, _, index, policy_index, extra, extras, cost, argument, grant_epoch, number)
  if code >= IMPORT then
    return migration_step(code, index, policy_index, ARGV[extra], cost, argument)
  end
  if (index ~= open_index or code == PEEK) and not open(index) then
    return pack(REPLY, FOREIGN_VALUE, 0, 0, 0, 0, 0, 0), FOREIGN_VALUE
  end
  local policy = policy_of(ARGV[policy_index])
  local is_unlimited = policy.kind == UNLIMITED
  if not rule then
    if extras > 0 and redis.call('EXISTS', unpack(KEYS, extra, extra + extras - 1)) > 0 then
      return pack(REPLY, HAS_FORMAT_1, 0, 0, 0, 0, 0, 0), HAS_FORMAT_1
    end
    rule = policy.rule
  elseif rule ~= policy.rule then
    -- Only a decision takes a key from its own policy back to the limiter's.
    local stored = policy_of(rule)
    if is_unlimited or code > PEEK and stored.is_own and not policy.is_own then
      policy = stored
    else
      move_to(policy)
    end
  end
  policy.algorithm.advance()
  written = now
  if code == TAKE_UP_TO and cost > 1 and not is_unlimited then
    cost = max(1, min(cost, paused > now and 0 or policy.algorithm.remaining()))
  elseif code > PEEK then
    return change(policy, is_unlimited, code, cost, argument, grant_epoch, number)
  end
  local answer, status = decide(policy, is_unlimited, cost, argument, should_book)
  if code == PEEK or size == 0 and not is_dirty then
    open_index, is_dirty = nil, false
  end
  return answer, status
end

local function run_batch()
  local operations, replies, at = ARGV[2], {}, 1
  local OPERATION_SIZE = 43
  while at < #operations do
    -- The takes of a group are all tried first, and booked only if all would pass.
    local group, passes = unpack_from('<H', operations, at + 1), true
    for member = 0, group > 1 and group - 1 or -1 do
      local answer, status = run(false, unpack_from(OPERATION, operations, at + member * OPERATION_SIZE))
      replies[#replies + 1], passes = answer, passes and status == DONE
    end
    local before = group > 1 and #replies - group or #replies
    for member = 1, passes and group or 0 do
      replies[before + member] = run(true, unpack_from(OPERATION, operations, at + (member - 1) * OPERATION_SIZE))
    end
    at = at + group * OPERATION_SIZE
  end
  return table.concat(replies)
end

-- A batch that has changed something leaves a receipt, so that if it is sent again after its reply
-- was lost, it gets the same reply and changes nothing.
if is_cluster == 0 then
  local key, receipt = KEYS[key_count + 1], values[key_count + 1]
  if receipt == nil then
    receipt = redis.call('GET', key)
  end
  if receipt and sub(receipt, 1, 8) == call_id then
    return sub(receipt, 9)
  end
  local replies = run_batch()
  close()
  if has_written then
    redis.call('SET', key, call_id .. replies, 'PX', string.format('%d', receipt_life / 1000))
  end
  return replies
end

-- A cluster refuses a call on several keys while their slot is being moved. So there a batch has
-- one key, and its record holds the last few receipts, newest first.
local kept = {}
if string.byte(ARGV[2]) < READ and open(1) then
  local at = 1
  while at < #receipts do
    local id, expiry, replies, next_at = unpack_from('<c8dI4c0', receipts, at)
    if id == call_id then
      return replies
    elseif expiry > now and #kept < 7 then
      kept[#kept + 1] = sub(receipts, at, next_at - 1)
    end
    at = next_at
  end
end
local replies = run_batch()
if (is_dirty or has_written) and (open_index or open(1)) then
  receipts = pack('<c8dI4c0', call_id, now + receipt_life, #replies, replies) .. table.concat(kept)
  needed, is_dirty = max(needed, now + receipt_life - EXPIRY_SLACK), true
  close()
end
return replies
