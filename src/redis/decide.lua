-- One decision. The lines before this set `algorithm`, `amount`, `period`, `size`, `now` and
-- `linger`. Times are microseconds, and every number is whole and below 2^53.
--
-- KEYS: the state, and a receipt if the connection may send a call twice.
-- ARGV: the cost, which if negative means "up to"; the longest wait; the receipt's life in ms.
-- Returns four doubles in a string, which costs the server less than a list: the permits taken or
-- -1, the delay or the wait, what remains, and the time until new.

local key, receipt = KEYS[1], KEYS[2]
local cost, patience = ARGV[1] + 0, ARGV[2] or 0
patience = patience + 0
local floor, ceil, max = math.floor, math.ceil, math.max

if receipt then
  local earlier = redis.call('GET', receipt)
  if earlier then
    return earlier
  end
end

-- Each branch sets these as they stand, and if the call passes, as they stand after it.
local delay, wait, remaining, reset, state = 0, 0, 0, 0, nil

if algorithm == 'token_bucket' or algorithm == 'leaky_bucket' then
  -- A permit is `period` parts, and `amount` parts are paid off each microsecond.
  local leaky, debt = algorithm == 'leaky_bucket', 0
  local stored = redis.call('GET', key)
  if stored then
    local time, owed = struct.unpack('<dd', stored)
    debt = max(0, owed - (now - time) * amount)
  end
  if cost < 0 then
    cost = max(1, math.min(-cost, size - ceil(debt / period)))
  end
  if cost > 0 then
    local over = debt + (cost - size) * period
    local late = leaky and debt or over
    wait = ceil(max(late - patience * amount, leaky and over or 0) / amount)
    if wait <= 0 then
      delay, debt = ceil(max(0, late) / amount), debt + cost * period
      state = struct.pack('<dd', now, debt)
    end
  end
  remaining, reset = leaky and debt > 0 and 0 or size - ceil(debt / period), ceil(debt / amount)

elseif algorithm == 'fixed_window' or algorithm == 'aligned_window' then
  local opening, used = now, 0
  local stored = redis.call('GET', key)
  if stored then
    opening, used = struct.unpack('<dd', stored)
  end
  if used == 0 or opening + period <= now then
    opening, used = algorithm == 'fixed_window' and now or now - now % period, 0
  end
  if cost > 0 then
    local start, sum = opening, used + cost
    if sum > amount then
      start, sum = opening + period, cost
    end
    wait = start - now - patience
    if wait <= 0 then
      delay, opening, used = max(0, start - now), start, sum
      state = struct.pack('<dd', opening, used)
    end
  end
  remaining, reset = opening > now and 0 or amount - used, used > 0 and opening + period - now or 0

elseif algorithm == 'sliding_window' then
  local opening, previous, current = now - now % period, 0, 0
  local stored = redis.call('GET', key)
  if stored then
    local start, older, newer = struct.unpack('<ddd', stored)
    if start >= opening then
      opening, previous, current = start, older, newer
    elseif start + period == opening then
      previous = newer
    end
  end
  if cost > 0 then
    local start, older, newer = opening, previous, current + cost
    while (amount - newer) * period < older do
      start, older, newer = start + period, newer - cost, cost
    end
    local fits_for = older > 0 and math.min(period, floor((amount - newer) * period / older)) or period
    local late = start + period - fits_for - now
    wait = late - patience
    if wait <= 0 then
      delay, opening, previous, current = max(0, late), start, older, newer
      state = struct.pack('<ddd', opening, previous, current)
    end
  end
  local left = opening + period - now
  remaining = opening > now and 0 or amount - current - ceil(previous * left / period)
  reset = current > 0 and left + period or previous > 0 and left or 0

else
  -- A list of entries, oldest first: an expiry, and the running totals before and after it.
  -- `size` is the number of slices, or for a log its ticks in a period, or zero for none.
  local TOTALS = 2 ^ 52

  -- The first entry from `low` that is live and has at most `most` permits after it. As a rule
  -- that is near `low`, so this gallops before it bisects. The newest entry must be live.
  local function find(low, total, most)
    local high, probe, step, expiry, before = nil, low, 1, nil, nil
    while low ~= high do
      local found = redis.call('LINDEX', key, probe == 0 and '0' or probe)
      local time, from, to
      if found then
        time, from, to = struct.unpack('<ddd', found)
      end
      if not found or time > now and (total - to) % TOTALS <= most then
        high, expiry, before = probe, time, from
      else
        low = probe + 1
      end
      probe, step = high and floor((low + high) / 2) or probe + step, step * 2
    end
    return expiry, before, low
  end

  local newest = redis.call('LINDEX', key, '-1')
  local last, before, total, held, first = now, 0, 0, 0, 0
  if newest then
    last, before, total = struct.unpack('<ddd', newest)
  end
  if last > now then
    local _, released, index = find(0, total, TOTALS)
    first, held = index, (total - released) % TOTALS
  else
    last = now
  end
  if cost > 0 then
    local start = held + cost > amount and find(first, total, amount - cost) or now
    wait = start - now - patience
    if wait <= 0 then
      local expiry = start + period
      if size > 0 then
        local into = start % period
        local tick = algorithm == 'sliced_window' and floor(into * size / period) + 1 or ceil(into * size / period)
        expiry = expiry - into + ceil(tick * period / size)
      end
      if first > 0 then
        redis.call('LTRIM', key, first, '-1')
      elseif newest and held == 0 then
        redis.call('DEL', key)
      end
      local after = (total + cost) % TOTALS
      if expiry <= last then
        redis.call('LSET', key, '-1', struct.pack('<ddd', last, before, after))
      else
        last = expiry
        redis.call('RPUSH', key, struct.pack('<ddd', last, total, after))
        redis.call('PEXPIRE', key, string.format('%d', ceil((last - now) / 1000) + linger))
      end
      delay, held = start - now, held + cost
    end
  end
  remaining, reset = amount - held, last - now
end

remaining = max(0, remaining)
if wait > 0 then
  return struct.pack('<dddd', -1, wait, remaining, reset)
end
if state then
  redis.call('SET', key, state, 'PX', string.format('%d', ceil(reset / 1000) + linger))
end
local reply = struct.pack('<dddd', cost, delay, remaining, reset)
if receipt and cost > 0 then
  redis.call('SET', receipt, reply, 'PX', ARGV[3])
end
return reply
