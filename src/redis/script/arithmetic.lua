-- Whole-number arithmetic in Lua's doubles. Times are microseconds since the Unix epoch.

local floor, ceil, min, max = math.floor, math.ceil, math.min, math.max
local pack, unpack_from, sub = struct.pack, struct.unpack, string.sub

-- Nothing is booked further ahead than this.
local YEAR = 366 * 86400 * 1e6

-- The quotient and the remainder of a * b / c, for a c up to 2^50. A product that is too long for
-- a double is kept as its rounded value and the rounding error (Dekker's algorithm).
local function multiply_divide(a, b, c)
  local product = a * b
  if product < 2 ^ 52 and product > -2 ^ 52 then
    local rest = product % c
    return (product - rest) / c, rest
  end
  local function rounding_error(x, y)
    local x_scaled, y_scaled = x * (2 ^ 27 + 1), y * (2 ^ 27 + 1)
    local x_high, y_high = x_scaled - (x_scaled - x), y_scaled - (y_scaled - y)
    local x_low, y_low = x - x_high, y - y_high
    return x_high * y_high - x * y + x_high * y_low + x_low * y_high + x_low * y_low
  end
  local quotient = floor(product / c)
  local rest = (product - quotient * c) + (rounding_error(a, b) - rounding_error(quotient, c))
  return quotient + floor(rest / c), rest % c
end

local function multiply_divide_up(a, b, c)
  local quotient, rest = multiply_divide(a, b, c)
  return rest > 0 and quotient + 1 or quotient
end
