//! Reads decimal numbers exactly. A float cannot hold a Unix time to the nanosecond.

use anyhow::{Context, Result};

/// The number `digits` × 10^`exponent`.
pub struct Decimal {
    negative: bool,
    digits: String,
    exponent: i64,
}

impl Decimal {
    /// Takes a sign, a fraction of any length and an exponent, as in `-1.25e3`.
    pub fn parse(text: &str) -> Option<Self> {
        let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
        let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let number = Self {
            negative: text.starts_with('-'),
            digits: [whole, fraction].concat(),
            exponent: i64::from(exponent.parse::<i16>().ok()?) - fraction.len() as i64,
        };
        let all_digits = number.digits.bytes().all(|byte| byte.is_ascii_digit());
        (all_digits && !number.digits.is_empty()).then_some(number)
    }

    /// The power of ten that the last written digit stands for.
    pub fn exponent(&self) -> i64 {
        self.exponent
    }

    /// The nearest whole number to this one times 10^`power`, unless that overflows.
    pub fn scaled(&self, power: i64) -> Option<i128> {
        let digit = |place: i64| {
            let digit = self.digits.as_bytes().get(usize::try_from(place).ok()?)?;
            Some(i128::from(digit - b'0'))
        };
        let point = self.digits.len() as i64 + self.exponent + power;
        let whole = (0..point).try_fold(0_i128, |sum, place| {
            sum.checked_mul(10)?.checked_add(digit(place).unwrap_or(0))
        })?;
        let rounded = whole.checked_add(i128::from(digit(point) >= Some(5)))?;
        Some(if self.negative { -rounded } else { rounded })
    }

    fn is_whole(&self) -> bool {
        let places = usize::try_from(-self.exponent).unwrap_or(0);
        let mut fraction = self.digits.bytes().rev().take(places);
        fraction.all(|digit| digit == b'0')
    }
}

pub fn parse_cost(field: &str) -> Result<u64> {
    // Spreadsheets add `.0` and `.00`, but `1.000` could be a thousand.
    Decimal::parse(field)
        .filter(|number| number.is_whole() && !field.ends_with(".000"))
        .and_then(|number| number.scaled(0)?.try_into().ok())
        .with_context(|| {
            format!("cannot read {field:?} as a cost; write a whole number with no separators")
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cost_keeps_every_digit() {
        for (field, cost) in [
            ("0", 0),
            ("+7", 7),
            ("7.00", 7),
            ("7.000000", 7),
            ("1.000e3", 1000),
            ("4.808000000000000000e+03", 4808),
            ("9.007199254740993e15", 9_007_199_254_740_993),
            ("18446744073709551615", u64::MAX),
        ] {
            assert_eq!(parse_cost(field).unwrap(), cost, "{field}");
        }
    }

    #[test]
    fn a_cost_that_is_not_plainly_a_whole_number_is_refused() {
        let fields = "|.|-|e3|1e|-1|--1|1.5|1.000|1,000|1 000|1e-1|1e3.0|1e99|NaN|inf|0x10\
            |1.00000000000000000001e0|18446744073709551616";
        for field in fields.split('|') {
            assert!(parse_cost(field).is_err(), "{field}");
        }
    }
}
