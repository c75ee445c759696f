//! The text form: `[ALGORITHM] AMOUNT/PERIOD [OPTION NUMBER]`.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

#[cfg(feature = "calendar")]
use super::calendar::CalendarPeriod;
use super::{Kind, Policy, Rate, default_capacity, most_slices};
use crate::error::{Error, ErrorKind, bail};
use crate::time::Nanos;

const MAX_BYTES: usize = 256;
const FORM: &str = "write [ALGORITHM] AMOUNT/PERIOD [OPTION NUMBER], such as `100/s burst 20` or \
                    `sliding_log 5/15min`";
const NEEDS_FEATURE: &str = if cfg!(feature = "calendar") {
    ""
} else {
    " with tickgate's feature `calendar`"
};

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.algorithm();
        f.pad(&match (self.0, self.rate()) {
            (Kind::TokenBucket { rate, burst }, _) => format!("{name} {rate} burst {burst}"),
            (Kind::LeakyBucket { rate, capacity }, _) => {
                format!("{name} {rate} capacity {capacity}")
            }
            (Kind::SlicedWindow { rate, slices }, _) => format!("{name} {rate} slices {slices}"),
            #[cfg(feature = "calendar")]
            (Kind::CalendarWindow { amount, calendar }, _) => format!("{name} {amount}/{calendar}"),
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
        let visible = text.replace(is_invisible, "");
        let (rest, zone) = split_zone(&visible);
        parse(&split(rest), zone)
            .map_err(|cause| cause.context(format_args!("policy {:?}", text.trim())))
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

fn is_invisible(c: char) -> bool {
    matches!(c, '\u{feff}' | '\u{200b}'..='\u{200f}' | '\u{2060}')
}

/// Cuts off the zone's name, in which marks and digits do not mean what they do elsewhere.
fn split_zone(text: &str) -> (&str, Option<&str>) {
    let lower = text.to_ascii_lowercase();
    let found = [
        "time zone",
        "time_zone",
        "time-zone",
        "timezone",
        "zone",
        "tz",
    ]
    .into_iter()
    .flat_map(|word| lower.match_indices(word))
    .map(|(start, word)| (&text[..start], &text[start + word.len()..]))
    .find(|(before, after)| {
        !before.ends_with(char::is_alphabetic) && !after.starts_with(char::is_alphabetic)
    });
    let is_padding = |c: char| c.is_whitespace() || matches!(c, '=' | ':' | '"' | '\'');
    found.map_or((text, None), |(rest, zone)| {
        (rest, Some(zone.trim_matches(is_padding)))
    })
}

/// Cuts text into numbers, words and single marks, in lower case but for a lone `M`.
fn split(text: &str) -> Vec<String> {
    let mut chars = text.chars().peekable();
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

fn parse(tokens: &[String], zone: Option<&str>) -> Result<Policy, Error> {
    let tokens: Vec<&str> = tokens.iter().map(String::as_str).collect();
    if let Some(mark) = tokens
        .iter()
        .find(|t| **t != "/" && !t.contains(char::is_alphanumeric))
    {
        bail!(InvalidPolicy, "{mark:?} has no meaning here; {FORM}");
    }
    let words = tokens.iter().take_while(|token| !is_number(token)).count();
    let (algorithm, rest) = (tokens[..words].concat(), &tokens[words..]);
    if zone.is_some() && algorithm != "calendarwindow" {
        bail!(
            InvalidPolicy,
            "only calendar_window takes a `zone`, as in `calendar_window 100/day zone Europe/Berlin`"
        );
    }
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
    if algorithm == "calendarwindow" {
        return parse_calendar(parse_count(amount)?, rest, zone.unwrap_or("UTC"));
    }
    let is_option = |token: &&str| matches!(*token, "burst" | "capacity" | "slices");
    let (period, option) = rest.split_at(rest.iter().position(is_option).unwrap_or(rest.len()));
    let ((permits, periods), length) = (parse_amount(amount)?, parse_period(period)?);
    let rate = Rate::new(permits, length.saturating_mul(periods));
    if periods > 1 {
        check_fraction(&algorithm, amount, rate)?;
    }
    let rounded_up = permits.div_ceil(periods.into());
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
    if let Some(unit @ ("month" | "year")) = period.iter().find_map(|unit| calendar_unit(unit)) {
        let instead = format!("`calendar_window {rounded_up}/{unit}`{NEEDS_FEATURE}");
        match (algorithm.as_str(), option) {
            ("alignedwindow", _) => bail!(
                InvalidPolicy,
                "months and years differ in length; write {instead}, or days as in `30days`"
            ),
            ("", None) => bail!(
                InvalidPolicy,
                "a {unit} needs an algorithm or a burst; write {instead} to start afresh each \
                 {unit}, or add `burst {rounded_up}` for a bucket"
            ),
            _ => {}
        }
    }
    let policy = build(&algorithm, rate, rounded_up, option)?;
    if algorithm.is_empty() && option.is_none() && length > Duration::from_secs(60) {
        return Err(needs_algorithm(rate));
    }
    Ok(policy)
}

fn calendar_unit(word: &str) -> Option<&'static str> {
    match word.strip_suffix('s').unwrap_or(word) {
        "d" | "day" => Some("day"),
        "w" | "wk" | "week" => Some("week"),
        "mo" | "month" => Some("month"),
        "y" | "yr" | "year" => Some("year"),
        _ => None,
    }
}

#[cfg(feature = "calendar")]
fn parse_calendar(amount: u64, period: &[&str], zone: &str) -> Result<Policy, Error> {
    let unit = match period {
        [unit] | ["1", unit] => calendar_unit(unit),
        _ => None,
    };
    let period = match unit {
        Some("day") => CalendarPeriod::Day,
        Some("week") => CalendarPeriod::Week,
        Some("month") => CalendarPeriod::Month,
        Some("year") => CalendarPeriod::Year,
        _ => bail!(
            InvalidPolicy,
            "calendar_window takes one `day`, `week`, `month` or `year` and then only a zone, as in \
             `calendar_window {amount}/month zone Europe/Berlin`; for other periods use aligned_window"
        ),
    };
    Policy::calendar_window(amount, period, &zone.replace(' ', "_"))
}

#[cfg(not(feature = "calendar"))]
fn parse_calendar(_: u64, _: &[&str], _: &str) -> Result<Policy, Error> {
    bail!(
        InvalidPolicy,
        "calendar_window needs tickgate's feature `calendar`; turn it on in Cargo.toml, or use \
         aligned_window for UTC days"
    )
}

/// Checks a `rate` whose period was stretched to make the fraction `written` whole.
///
/// That changes nothing for a bucket. A window of `5/2min` lets five calls through at once, which
/// `2.5/min` does not say, so a window takes only a fraction that comes to one permit.
fn check_fraction(algorithm: &str, written: &str, rate: Rate) -> Result<(), Error> {
    if rate.nanos() > Nanos::YEAR {
        bail!(
            InvalidPolicy,
            "the fraction `{written}` comes to whole permits only over more than 366 days; write \
             fewer decimals, or a whole number in a longer period, such as `1/3s`"
        );
    }
    if rate.amount() > 1 && (algorithm.ends_with("window") || algorithm.ends_with("log")) {
        bail!(
            InvalidPolicy,
            "a window holds whole permits, and `{written}` is a fraction; round it, write `{rate}` \
             for a longer window at the same rate, or use token_bucket"
        );
    }
    Ok(())
}

/// `size` is the default burst.
fn build(
    algorithm: &str,
    rate: Rate,
    size: u64,
    option: Option<(&str, u64)>,
) -> Result<Policy, Error> {
    let number_or = |default| option.map_or(default, |(_, number)| number);
    let (policy, own_option) = match algorithm {
        "" | "tokenbucket" => (Policy::token_bucket(rate, number_or(size)), "burst"),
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
             aligned_window, calendar_window, sliding_window, sliced_window or sliding_log"
        ),
    };
    match option {
        Some((name, _)) if name != own_option => bail!(
            InvalidPolicy,
            "`{name}` does not go with this algorithm; token_bucket takes `burst`, leaky_bucket \
             `capacity` and sliced_window `slices`"
        ),
        _ => policy,
    }
}

fn needs_algorithm(rate: Rate) -> Error {
    let (amount, aligned) = (rate.amount(), Policy::aligned_window(rate));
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

/// Whether the mark in `number` could be a decimal point or a thousands separator, as in `1.000`.
fn is_ambiguous(number: &str) -> bool {
    number.split_once(['.', ',']).is_some_and(|(whole, part)| {
        part.contains(['.', ',']) || (part.len() == 3 && !matches!(whole, "" | "0"))
    })
}

/// An amount as so many permits in so many periods, in lowest terms.
fn parse_amount(number: &str) -> Result<(u64, u32), Error> {
    let Some((whole, part)) = number
        .split_once(['.', ','])
        .filter(|_| !is_ambiguous(number))
    else {
        return Ok((parse_count(number)?, 1));
    };
    let part = part.trim_end_matches('0');
    let permits = format!("0{}{part}", whole.replace('_', "")).parse::<u64>();
    let (Ok(mut permits), Some(mut periods)) = (permits, 10_u32.checked_pow(part.len() as u32))
    else {
        bail!(
            InvalidPolicy,
            "cannot read `{number}` as a fraction; write up to 9 decimals, as in `0.5/s`"
        );
    };
    for factor in [2, 5] {
        while permits.is_multiple_of(factor.into()) && periods.is_multiple_of(factor) {
            (permits, periods) = (permits / u64::from(factor), periods / factor);
        }
    }
    Ok((permits, periods))
}

fn parse_count(number: &str) -> Result<u64, Error> {
    if is_ambiguous(number) {
        bail!(
            InvalidPolicy,
            "`{number}` could be a fraction or have a thousands separator; write `1000` or `1_000` \
             for a thousand, and a fraction without exactly three decimals, such as `1.5`"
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
        if is_ambiguous(number) {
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
