-- One key's stored state, which docs/design.md lays out: entries, oldest first, and then a footer.
--
-- An entry is a time at which it expires, a count of permits, and a note whose meaning is the
-- algorithm's. Entries are numbered in order, so a grant names its own. The newest is in the
-- footer, and a long list is read only where it is needed.

local FORMAT, FOOTER, FOOTER_SIZE = 2, '<c26dddddddddI4I4Bddddd', 147
-- A key outlives its use by up to this long, so that most writes leave its expiry alone.
local EXPIRY_SLACK = 1e6

-- One record is open at a time. It is reshaped if more than the last five numbers of its footer
-- have changed, and `needed` is the time until which it must be kept.
local open_index, is_dirty, is_reshaped, needed
-- The footer. `epoch` changes when earlier grants stop counting, and `held` sums the counts.
local rule, paused, epoch, expires, length, receipts, written, debt, parts
local base, first, last, oldest, held, time, count, note
-- The entries from `tail_first` up to the newest, and the last run that was read before those.
local tail, tail_first, page, page_first
local push, drop_expired, entry, extend_tail
