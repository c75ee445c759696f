-- One key's stored state, which docs/design.md lays out: entries, oldest first, and then a footer.
--
-- An entry is a time at which it expires, a count of permits, and a note whose meaning is the
-- algorithm's. Entries are numbered in order, so a grant names its own. The newest is in the
-- footer, and a long list is read only where it is needed.
--
-- One record is open at a time, in these variables, because a table for each costs too much.

local FORMAT, FOOTER, FOOTER_SIZE, ENTRY_SIZE = 2, '<c26ddddddddddddddI4I4B', 147, 24
-- The bytes at the end of a log that are read first.
local FIRST_READ = 320
-- A key outlives its use by up to this long, so that most writes leave its expiry alone.
local EXPIRY_SLACK = 1e6

local now, linger, receipt_life, call_id, key_count, is_cluster, has_log = unpack_from('<dddc8HBB', ARGV[1])
if now < 0 then
  local clock = redis.call('TIME')
  now = clock[1] * 1e6 + clock[2]
end

-- The whole values that have been read or written, by the key's index. `false` is a missing one.
local values = has_log == 0 and redis.call('MGET', unpack(KEYS, 1, key_count + 1 - is_cluster)) or {}

local open_index, is_dirty, has_written
-- The time until which the record must be kept, as far as the operations so far know.
local needed
-- The footer. `epoch` changes when earlier grants stop counting, and `held` sums the counts.
local rule, written, paused, epoch, expires, debt, parts, size, receipts
local base, first, last, oldest, held, time, count, note
-- The entries from `tail_first` up to the newest, and the last run that was read before those.
local tail, tail_first, page, page_first

local function read_entries(from, to)
  return redis.call('GETRANGE', KEYS[open_index], (from - base) * ENTRY_SIZE, (to - base) * ENTRY_SIZE - 1)
end

local function extend_tail(from)
  if from < tail_first then
    tail, tail_first = read_entries(from, tail_first) .. tail, from
  end
end

local function entry(number)
  if number == last then
    return time, count, note
  elseif number >= tail_first then
    return unpack_from('<ddd', tail, (number - tail_first) * ENTRY_SIZE + 1)
  elseif not page or number < page_first or (number - page_first) * ENTRY_SIZE >= #page then
    page, page_first = read_entries(number, min(tail_first, number + (page and 128 or 3))), number
  end
  return unpack_from('<ddd', page, (number - page_first) * ENTRY_SIZE + 1)
end

local function push(new_time, new_count, new_note)
  if first <= last then
    tail = tail .. pack('<ddd', time, count, note)
  else
    tail, tail_first, oldest = '', first, new_time
  end
  last, held, time, count, note = last + 1, held + new_count, new_time, new_count, new_note
end

local function drop_expired()
  local from = first
  while first <= last and oldest <= now do
    local expiry, permits = entry(first)
    if expiry > now then
      oldest = expiry
    else
      first, held = first + 1, held - permits
    end
  end
  -- Saved even by a refusal, so that the next call need not walk as far.
  is_dirty = is_dirty or first - from > 64
end

-- The edits that a decision never makes.
local function entry_edits()
  local edits = {}

  function edits.set(number, new_time, new_count, new_note)
    held = held + new_count - select(2, entry(number))
    oldest = number == first and new_time or oldest
    if number == last then
      time, count, note = new_time, new_count, new_note
    else
      extend_tail(number)
      local at = (number - tail_first) * ENTRY_SIZE
      tail = sub(tail, 1, at) .. pack('<ddd', new_time, new_count, new_note) .. sub(tail, at + ENTRY_SIZE + 1)
    end
  end

  -- Removes the newest entries for as long as they are empty, and returns the sum of their notes.
  function edits.pop_empty()
    local notes, number, older = 0, last, { time, count, note }
    while number >= first and older[2] == 0 do
      notes, number = notes + older[3], number - 1
      if number >= first then
        extend_tail(number < tail_first and max(first, 2 * number - last) or number)
        older = { entry(number) }
      end
    end
    tail = sub(tail, 1, max(0, number - tail_first) * ENTRY_SIZE)
    last, time, count, note = number, older[1], older[2], older[3]
    return notes
  end

  -- Removes every entry. The next one gets this number.
  function edits.restart(number)
    first, last, held, tail, tail_first = number, number - 1, 0, '', number
  end

  return edits
end

local function save()
  local is_due = needed > expires or expires <= now
  if is_due then
    expires = max(needed, now) + EXPIRY_SLACK
  end
  if first > last then
    tail, tail_first = '', first
  elseif first - base > last - first then
    -- More than half has expired, so the value is written anew without that.
    extend_tail(first)
  end
  local is_whole = tail_first <= first
  if is_whole then
    tail = first > tail_first and sub(tail, (first - tail_first) * ENTRY_SIZE + 1) or tail
    base, tail_first = first, first
  end
  local offset = (tail_first - base) * ENTRY_SIZE
  local length, padding = offset + #tail + #receipts + FOOTER_SIZE, ''
  if length < size and not is_whole then
    length, padding = size, string.rep('\0', size - length)
  end
  local key, value = KEYS[open_index], pack(FOOTER, rule, written, paused, epoch, expires, debt, parts,
    base, first, last, oldest, held, time, count, note, length, #receipts, FORMAT)
  if length > FOOTER_SIZE then
    value = tail .. padding .. receipts .. value
  end
  local is_replaced = is_whole and (is_due or length < size)
  local life = (is_due or is_replaced) and string.format('%d', (expires - now) / 1000 + linger)
  if is_replaced then
    redis.call('SET', key, value, 'PX', life)
  else
    redis.call('SETRANGE', key, is_whole and '0' or string.format('%d', offset), value)
    if is_due then
      redis.call('PEXPIRE', key, life)
    end
  end
  values[open_index], has_written = is_whole and value or nil, true
end

local function close()
  if is_dirty then
    save()
  end
  open_index, is_dirty = nil, false
end

-- Opens a key's record, or a new one with no rule. Tells whether the key holds nothing else.
local function open(index)
  close()
  local key, value = KEYS[index], values[index]
  if value == nil then
    value = redis.pcall('GETRANGE', key, '-' .. FIRST_READ, '-1')
    if value.err then
      return false
    end
  elseif not value and redis.call('EXISTS', key) == 1 then
    return false
  end
  needed, page = 0, nil
  if not value or value == '' then
    rule, written, paused, epoch, expires, debt, parts, size, receipts = nil, now, 0, now, 0, 0, 0, 0, ''
    base, first, last, oldest, held, time, count, note, tail, tail_first = 1, 1, 0, 0, 0, 0, 0, 0, '', 1
    open_index = index
    return true
  end
  local footer_at, receipts_size, format = #value - FOOTER_SIZE
  if footer_at < 0 then
    return false
  end
  rule, written, paused, epoch, expires, debt, parts, base, first, last, oldest, held, time, count, note,
    size, receipts_size, format = unpack_from(FOOTER, value, footer_at + 1)
  if format ~= FORMAT then
    return false
  end
  receipts, tail, tail_first = '', '', last
  if receipts_size > 0 then
    receipts = redis.call('GETRANGE', key, -FOOTER_SIZE - receipts_size, -FOOTER_SIZE - 1)
  end
  if size == #value and last > base then
    tail, tail_first = sub(value, 1, (last - base) * ENTRY_SIZE), base
  end
  open_index = index
  return true
end
