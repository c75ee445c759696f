-- The policies of a call, and moving a record from one policy to another.

-- Under `unlimited`, a record that has never had a rate holds only a pause.
local function unlimited()
  local function nothing() end
  return {
    advance = nothing,
    remaining = function() return 0, 0 end,
    changes = function() return { refund = nothing, overdraw = nothing, migrate = nothing } end,
  }
end

local ALGORITHMS = {
  [UNLIMITED] = unlimited,
  bucket, bucket, fixed_window, fixed_window, fixed_window, sliding_window, log, log,
}

local policies = {}

-- A record stores only a policy's first 26 bytes, which are its rule. In an argument, the time
-- since the caller changed to it and the starts of a calendar's windows follow.
local function policy_of(text)
  local policy = policies[text]
  if not policy then
    local kind, is_own, amount, period, policy_size = unpack_from('<BBddd', text)
    local is_bucket = kind == TOKEN_BUCKET or kind == LEAKY_BUCKET
    policy = {
      rule = sub(text, 1, 26), kind = kind, is_own = is_own == 1, is_bucket = is_bucket,
      amount = amount, period = period, size = policy_size, max_cost = is_bucket and policy_size or amount,
      age = #text > 26 and unpack_from('<d', text, 27),
    }
    if #text > 34 then
      policy.starts = { unpack_from('<' .. string.rep('d', (#text - 34) / 8), text, 35) }
      table.remove(policy.starts)
    end
    policy.algorithm, policies[text] = ALGORITHMS[kind](policy), policy
  end
  return policy
end

local function changes_of(policy)
  policy.changes = policy.changes or policy.algorithm.changes()
  return policy.changes
end

local function advance(policy)
  policy.algorithm.advance()
  written = now
end

-- Forgets what was used. Earlier grants then name no entry.
local function start_afresh()
  entry_edits().restart(1)
  debt, parts, epoch = 0, 0, max(now, epoch + 1)
end

-- Moves the open record to `policy`, as of when the caller changed to it.
local function move_to(policy)
  local old, real_now = policy_of(rule), now
  now = min(now, max(now - policy.age, written))
  advance(old)
  if old.kind == policy.kind then
    changes_of(policy).migrate(old)
  else
    -- What another algorithm has used counts as just taken.
    local permits, reset = old.algorithm.remaining()
    local used = old.is_bucket and ceil(debt + parts / old.period) or old.max_cost - permits
    start_afresh()
    if policy.is_bucket then
      changes_of(policy).overdraw(min(used, policy.size + multiply_divide(reset, policy.amount, policy.period)))
    elseif used > 0 then
      policy.algorithm.book(used, now)
    end
  end
  now, rule, is_dirty = real_now, policy.rule, true
end
