-- Reading and adding entries, which are 24 bytes each.

if not push and (kind > LEAKY_BUCKET or first <= last or argument > 0 or is_change) then
  local function read(from, to)
    return call('GETRANGE', KEYS[open_index], format('%d', (from - base) * 24), format('%d', (to - base) * 24 - 1))
  end

  function extend_tail(from)
    if from < tail_first then
      tail, tail_first = read(from, tail_first) .. tail, from
    end
  end

  function entry(number)
    if number == last then
      return time, count, note
    elseif number >= tail_first then
      return unpack_from('<ddd', tail, (number - tail_first) * 24 + 1)
    elseif not page or number < page_first or (number - page_first) * 24 >= #page then
      local to = number + (page and 128 or 3)
      page, page_first = read(number, to < tail_first and to or tail_first), number
    end
    return unpack_from('<ddd', page, (number - page_first) * 24 + 1)
  end

  -- Adds the permits to the newest entry if that expires no sooner, and otherwise adds an entry.
  function push(expiry, permits, new_note)
    held = held + permits
    if first > last then
      tail, tail_first, oldest = '', first, expiry
    elseif expiry <= time and kind > LEAKY_BUCKET then
      count = count + permits
      return
    else
      tail = tail .. pack('<ddd', time, count, note)
    end
    last, time, count, note, is_reshaped = last + 1, expiry, permits, new_note, true
  end

  function drop_expired()
    local from = first
    while first <= last and oldest <= now do
      local expiry, permits = entry(first)
      if expiry > now then
        oldest = expiry
      else
        first, held, is_reshaped = first + 1, held - permits, true
      end
    end
    -- Even a refusal saves this, so that the next call need not walk as far.
    is_dirty = is_dirty or first - from > 64
  end
end
