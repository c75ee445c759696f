-- Whole-number arithmetic in Lua's doubles. Times are microseconds since the Unix epoch.

local call, pack, unpack_from, sub, format = redis.call, struct.pack, struct.unpack, string.sub, string.format

-- The quotient and the remainder of a * b / c, for a c up to 2^50, and the quotient rounded up. A
-- product that is too long for a double is kept as its rounded value and the rounding error
-- (Dekker's algorithm).
local function multiply_divide(a, b, c)
  local product = a * b
  local rest = product % c
  local quotient = (product - rest) / c
  if product >= 2 ^ 52 or product <= -2 ^ 52 then
    local function rounding_error(x, y)
      local x_scaled, y_scaled = x * (2 ^ 27 + 1), y * (2 ^ 27 + 1)
      local x_high, y_high = x_scaled - (x_scaled - x), y_scaled - (y_scaled - y)
      local x_low, y_low = x - x_high, y - y_high
      return x_high * y_high - x * y + x_high * y_low + x_low * y_high + x_low * y_low
    end
    quotient = math.floor(product / c)
    rest = (product - quotient * c) + (rounding_error(a, b) - rounding_error(quotient, c))
    quotient, rest = quotient + math.floor(rest / c), rest % c
  end
  return quotient, rest, rest > 0 and quotient + 1 or quotient
end
