//! The text form: `[ALGORITHM] AMOUNT/PERIOD [OPTION NUMBER]`.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use super::{Kind, Policy, Rate, default_capacity, most_slices};
use crate::error::{Error, ErrorKind, bail};

const MAX_BYTES: usize = 256;
const FORM: &str = "write [ALGORITHM] AMOUNT/PERIOD [OPTION NUMBER], such as `100/s burst 20` or \
                    `sliding_log 5/15min`";

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.algorithm();
        f.pad(&match (self.0, self.rate()) {
            (Kind::TokenBucket { rate, burst }, _) => format!("{name} {rate} burst {burst}"),
            (Kind::LeakyBucket { rate, capacity }, _) => {
                format!("{name} {rate} capacity {capacity}")
            }
            (Kind::SlicedWindow { rate, slices }, _) => format!("{name} {rate} slices {slices}"),
            (_, Some(rate)) => format!("{name} {rate}"),
            (_, None) => name.to_owned(),
        })
    }
}

impl FromStr for Policy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if text.len() > MAX_BYTES {
            bail!(
                InvalidPolicy,
                "a policy is at most {MAX_BYTES} bytes, not {}; {FORM}",
                text.len()
            );
        }
        parse(&split(text)).map_err(|cause| cause.context(format_args!("policy {:?}", text.trim())))
    }
}

#[cfg(feature = "serde")]
impl serde::Serialize for Policy {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for Policy {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?
            .parse()
            .map_err(serde::de::Error::custom)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Class {
    Number,
    Word,
    Other,
}

/// Cuts text into numbers, words and single marks, in lower case but for a lone `M`.
fn split(text: &str) -> Vec<String> {
    let is_invisible = |c| matches!(c, '\u{feff}' | '\u{200b}'..='\u{200f}' | '\u{2060}');
    let mut chars = text.chars().filter(|&c| !is_invisible(c)).peekable();
    let mut tokens: Vec<String> = Vec::new();
    let mut last = Class::Other;
    while let Some(c) = chars.next() {
        let before_digit = chars.peek().is_some_and(char::is_ascii_digit);
        let class = match c {
            '0'..='9' => Class::Number,
            '.' if before_digit => Class::Number,
            '_' | ',' if before_digit && last == Class::Number => Class::Number,
            _ if c.is_alphabetic() => Class::Word,
            _ => Class::Other,
        };
        let joins_words = matches!(c, '_' | '-' | '\u{2010}'..='\u{2013}') && !before_digit;
        let separates = c.is_whitespace() || matches!(c, '=' | ':' | ',') || joins_words;
        match (class, tokens.last_mut()) {
            (Class::Other, _) if separates => {}
            (Class::Number | Class::Word, Some(token)) if class == last => token.push(c),
            _ => tokens.push(c.into()),
        }
        last = class;
    }
    let fold = |token: String| {
        if token == "M" {
            token
        } else {
            token.to_lowercase()
        }
    };
    tokens.into_iter().map(fold).collect()
}

fn is_number(token: &str) -> bool {
    token.contains(|c: char| c.is_ascii_digit())
}

fn parse(tokens: &[String]) -> Result<Policy, Error> {
    let tokens: Vec<&str> = tokens.iter().map(String::as_str).collect();
    if let Some(mark) = tokens
        .iter()
        .find(|t| **t != "/" && !t.contains(char::is_alphanumeric))
    {
        bail!(InvalidPolicy, "{mark:?} has no meaning here; {FORM}");
    }
    let words = tokens.iter().take_while(|token| !is_number(token)).count();
    let (algorithm, rest) = (tokens[..words].concat(), &tokens[words..]);
    let (amount, rest) = match (algorithm.as_str(), rest) {
        ("unlimited", []) => return Ok(Policy::unlimited()),
        ("blocked", []) => return Ok(Policy::blocked()),
        (_, [amount, "/" | "per", rest @ ..])
        | (
            _,
            [
                amount,
                "r" | "req" | "request" | "requests",
                "/" | "per",
                rest @ ..,
            ],
        ) => (amount, rest),
        _ => bail!(InvalidPolicy, "there is no AMOUNT/PERIOD; {FORM}"),
    };
    let is_option = |token: &&str| matches!(*token, "burst" | "capacity" | "slices");
    let (period, option) = rest.split_at(rest.iter().position(is_option).unwrap_or(rest.len()));
    let rate = Rate::new(parse_count(amount)?, parse_period(period)?);
    let option = match option {
        [] => None,
        [name, number] => Some((*name, parse_count(number)?)),
        [name, ..] => {
            bail!(
                InvalidPolicy,
                "`{name}` takes one number and ends the policy, as in `{rate} {name} 20`"
            )
        }
    };
    let is_calendar = |unit: &&str| unit.starts_with("month") || unit.starts_with('y');
    if algorithm == "alignedwindow" && period.iter().any(is_calendar) {
        bail!(
            InvalidPolicy,
            "months and years differ in length, so no window aligns to them; write days, as in `30days`"
        );
    }
    build(&algorithm, rate, option)
}

fn build(algorithm: &str, rate: Rate, option: Option<(&str, u64)>) -> Result<Policy, Error> {
    let number_or = |default| option.map_or(default, |(_, number)| number);
    let amount = rate.amount();
    let (policy, own_option) = match algorithm {
        "" | "tokenbucket" => (Policy::token_bucket(rate, number_or(amount)), "burst"),
        "leakybucket" => (
            Policy::leaky_bucket(rate, number_or(default_capacity(rate))),
            "capacity",
        ),
        "fixedwindow" => (Policy::fixed_window(rate), ""),
        "alignedwindow" => (Policy::aligned_window(rate), ""),
        "slidingwindow" => (Policy::sliding_window(rate), ""),
        "slicedwindow" => (
            Policy::sliced_window(rate, number_or(most_slices(rate).min(10))),
            "slices",
        ),
        "slidinglog" => (Policy::sliding_log(rate), ""),
        _ => bail!(
            InvalidPolicy,
            "unknown algorithm; before a rate write token_bucket, leaky_bucket, fixed_window, \
             aligned_window, sliding_window, sliced_window or sliding_log"
        ),
    };
    match option {
        Some((name, _)) if name != own_option => bail!(
            InvalidPolicy,
            "`{name}` does not go with this algorithm; token_bucket takes `burst`, leaky_bucket \
             `capacity` and sliced_window `slices`"
        ),
        None if algorithm.is_empty() && rate.period() > Duration::from_secs(60) => {
            policy.and(Err(needs_algorithm(rate)))
        }
        _ => policy,
    }
}

fn needs_algorithm(rate: Rate) -> Error {
    let (amount, days) = (rate.amount(), rate.period().as_secs() / 86_400);
    let in_days = Rate::new(amount, Duration::from_secs(days * 86_400));
    let aligned = Policy::aligned_window(if days < 28 { rate } else { in_days });
    let any_span = Policy::sliding_log(rate).or_else(|_| Policy::sliced_window(rate, 1000));
    let windows = aligned.and_then(|aligned| {
        Ok(format!(
            "`{aligned}` to start afresh on the clock (UTC), `{}` for any span of that length, or ",
            any_span?
        ))
    });
    Error::new(
        ErrorKind::InvalidPolicy,
        format!(
            "a period over a minute needs an algorithm or a burst; write {}`{rate} burst {amount}` for a \
         bucket, which admits twice the amount in its first period",
            windows.unwrap_or_default()
        ),
    )
}

fn parse_count(number: &str) -> Result<u64, Error> {
    if number.contains([',', '.']) {
        bail!(
            InvalidPolicy,
            "`{number}` could be a fraction or have a thousands separator; write a whole number, \
             such as `1000` or `1_000`, and a longer period for a fraction: `1/2s` for `0.5/s`"
        );
    }
    match number.replace('_', "").parse() {
        Ok(count) => Ok(count),
        Err(_) => bail!(
            InvalidPolicy,
            "`{number}` is not a whole number up to {}; {FORM}",
            u64::MAX
        ),
    }
}

/// Hands humantime one number and unit at a time. Given them all, it reads `1 0s` as ten seconds
/// and can overflow into a panic.
fn parse_period(mut tokens: &[&str]) -> Result<Duration, Error> {
    const UNITS: &str = "write a period such as `s`, `10ms`, `5 minutes`, `1h 30m` or `day`";
    let mut total = Duration::ZERO;
    if let [unit] = tokens
        && !is_number(unit)
    {
        return parse_period(&["1", unit]);
    }
    loop {
        let (number, unit) = match *tokens {
            [_, "M", ..] => {
                bail!(
                    InvalidPolicy,
                    "`M` could be a minute or a month; write `min`, or days as in `30days`"
                )
            }
            [number, unit, ..] if is_number(number) && !is_number(unit) => (number, unit),
            [] => bail!(InvalidPolicy, "the period is missing; {UNITS}"),
            _ => bail!(
                InvalidPolicy,
                "cannot read `{}` as a period; {UNITS}, then `burst`, `capacity` or `slices`",
                tokens.join(" ")
            ),
        };
        if number
            .split_once('.')
            .is_some_and(|(whole, part)| part.len() == 3 && !matches!(whole, "" | "0"))
        {
            bail!(
                InvalidPolicy,
                "`{number}` could be a fraction or have a thousands separator; write a whole number of a unit, such as `1500ms`"
            );
        }
        let unit = match unit.trim_end_matches('s') {
            "millisecond" => "ms",
            "microsecond" => "us",
            "nanosecond" => "ns",
            _ => unit,
        };
        match humantime::parse_duration(&format!("{}{unit}", number.replace('_', ""))) {
            Ok(part) => total = total.saturating_add(part),
            Err(cause) => {
                let message = format!("cannot read `{number} {unit}` as a period; {UNITS}");
                return Err(Error::new(ErrorKind::InvalidPolicy, message).caused_by(cause));
            }
        }
        tokens = &tokens[2..];
        if tokens.is_empty() {
            return Ok(total);
        }
    }
}
