//! Reads a column of times, which are numbers or dates.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use jiff::fmt::temporal::Pieces;
use jiff::tz::Offset;

use crate::number::Decimal;

/// About 300 years. A larger number of seconds is most likely in a finer unit.
const MOST_NANOS: i128 = 10_i128.pow(19);

/// The numbers that spreadsheets store for the dates from 2010 to 2049.
const SPREADSHEET_DAYS: Range<i128> = 40_179..54_789;

/// What the numbers in the time column count.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Unit {
    S,
    Ms,
    Us,
    Ns,
    /// Days, which is how spreadsheets store dates, such as 46082.5
    Days,
    /// Dates with no separators, such as 20260301 or 20260301120000
    Date,
}

/// How a time was written.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    Number,
    /// A number such as `1.70E+09`, whose last digit stands for 1,000 s or more.
    CoarseNumber,
    /// A number with no `--unit` that lies in [`SPREADSHEET_DAYS`].
    MaybeDays,
    /// A date with no offset, which is read as UTC.
    Local,
    Utc,
    /// A date with an offset other than zero.
    Offset,
}

/// Reads the times of one file, and checks that they can be compared with each other.
pub struct Times {
    unit: Option<Unit>,
    /// The first example of each form.
    forms: Vec<(Form, String)>,
}

impl Times {
    pub fn new(unit: Option<Unit>) -> Self {
        let forms = Vec::new();
        Self { unit, forms }
    }

    pub fn read(&mut self, field: &str) -> Result<Timestamp> {
        let (time, form) = parse(field, self.unit)?;
        if self.forms.iter().any(|(seen, _)| *seen == form) {
            return Ok(time);
        }
        let is_number = |form| matches!(form, Form::Number | Form::CoarseNumber | Form::MaybeDays);
        for (seen, example) in &self.forms {
            ensure!(
                is_number(form) == is_number(*seen),
                "{field:?} follows {example:?}; write all the times as numbers, or all as dates"
            );
            ensure!(
                !([form, *seen].contains(&Form::Local) && [form, *seen].contains(&Form::Offset)),
                "{field:?} follows {example:?}; give all the times an offset, or none"
            );
        }
        self.forms.push((form, field.to_owned()));
        Ok(time)
    }

    /// One number may have a doubtful form by chance, but a whole column of them is refused.
    pub fn finish(self) -> Result<()> {
        match &self.forms[..] {
            [(Form::CoarseNumber, example)] => bail!(
                "all the times are rounded like {example}, as a spreadsheet shows long numbers; \
                 export them with all their digits"
            ),
            [(Form::MaybeDays, example)] => bail!(
                "times such as {example} could be a spreadsheet's dates or numbers of seconds; \
                 pass --unit days or --unit s"
            ),
            _ => Ok(()),
        }
    }
}

/// Whether any `--unit` could make a time of this field.
pub fn is_time(field: &str) -> bool {
    Decimal::parse(field).is_some() || parse_date(field).is_some()
}

fn parse(field: &str, unit: Option<Unit>) -> Result<(Timestamp, Form)> {
    let (name, power) = match unit {
        None | Some(Unit::S | Unit::Date) => ("seconds", 9),
        Some(Unit::Ms) => ("milliseconds", 6),
        Some(Unit::Us) => ("microseconds", 3),
        Some(Unit::Ns) => ("nanoseconds", 0),
        Some(Unit::Days) => ("days", 11),
    };
    let Some(number) = Decimal::parse(field).filter(|_| unit != Some(Unit::Date)) else {
        return parse_date(field).with_context(|| {
            format!(
                "cannot read {field:?} as a time; write ISO 8601, such as \
                 2026-03-01 12:00:00.25 +01:00, or a number such as 12.25"
            )
        });
    };
    if unit.is_none()
        && let Some((date, _)) = field.split('.').next().and_then(parse_date)
        && let date = Offset::UTC.to_datetime(date)
        && (1970..2100).contains(&date.year())
    {
        bail!(
            "{field} could be the date {date} or a number of seconds; pass --unit date or --unit s"
        );
    }
    let nanos = number
        .scaled(power)
        .and_then(|scaled| match unit {
            // A day is 864 × 10¹¹ ns. Spreadsheets keep whole milliseconds, and the rest is noise.
            Some(Unit::Days) => {
                Some(scaled.checked_mul(864)?.checked_add(500_000)? / 1_000_000 * 1_000_000)
            }
            _ => Some(scaled),
        })
        .filter(|nanos| (-MOST_NANOS..MOST_NANOS).contains(nanos))
        .with_context(|| {
            format!("{field} {name} is over 300 years; if the times are finer, pass --unit")
        })?;
    let form = match number.exponent() + power {
        12.. => Form::CoarseNumber,
        _ if unit.is_none() && SPREADSHEET_DAYS.contains(&(nanos / 1_000_000_000)) => {
            Form::MaybeDays
        }
        _ => Form::Number,
    };
    Ok((Timestamp::from_nanosecond(nanos)?, form))
}

fn parse_date(field: &str) -> Option<(Timestamp, Form)> {
    let text = to_iso_8601(field)?;
    let pieces = Pieces::parse(&text).ok()?;
    let offset = pieces.to_numeric_offset();
    let form = match offset {
        // A zone's name alone, as in `[Europe/Berlin]`, leaves the hour of a clock change unclear.
        None if pieces.time_zone_annotation().is_some() => return None,
        None => Form::Local,
        Some(Offset::UTC) => Form::Utc,
        Some(_) => Form::Offset,
    };
    let time = pieces.date().to_datetime(pieces.time().unwrap_or_default());
    Some((offset.unwrap_or(Offset::UTC).to_timestamp(time).ok()?, form))
}

/// Respells what databases, logs and spreadsheets write as the strict form that jiff reads.
fn to_iso_8601(field: &str) -> Option<String> {
    let (date, rest) = match leading_digits(field) {
        8.. => field.split_at(8),
        4 => field.split_at_checked(10)?,
        _ => return None,
    };
    let date = date.replace(['/', '.'], "-");
    let rest = rest.trim_start_matches(['T', 't', ' ']);
    let in_clock = |c: char| c.is_ascii_digit() || ":.,".contains(c);
    let (clock, zone) = rest.split_at(rest.find(|c| !in_clock(c)).unwrap_or(rest.len()));
    let (clock, fraction) = match leading_digits(clock) {
        // Milliseconds follow the seconds, as in `20260301120000250`.
        9 if clock.len() == 9 => clock.split_at(6),
        _ => clock.split_once(['.', ',']).unwrap_or((clock, "")),
    };
    let clock = match leading_digits(clock) {
        0 if clock.is_empty() && fraction.is_empty() => "00".to_owned(),
        1 if clock.contains(':') => format!("0{clock}"),
        _ => clock.to_owned(),
    };
    let fraction = match fraction {
        "" => String::new(),
        _ => format!(".{fraction:.9}"),
    };
    let zone = match zone.split_whitespace().collect::<Vec<_>>()[..] {
        [] => "",
        ["UTC" | "GMT" | "utc"] => "Z",
        [offset] => offset.trim_start_matches("UTC").trim_start_matches("GMT"),
        // Go adds the zone's abbreviation, as in `+0100 CET`.
        [offset, name] if name.len() > 2 && name.bytes().all(|c| c.is_ascii_uppercase()) => offset,
        _ => return None,
    };
    (leading_digits(zone) == 0).then(|| format!("{date}T{clock}{fraction}{zone}"))
}

fn leading_digits(text: &str) -> usize {
    text.bytes().take_while(u8::is_ascii_digit).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(field: &str, unit: Option<Unit>) -> Result<Timestamp> {
        Times::new(unit).read(field)
    }

    #[test]
    fn a_number_is_read_in_its_unit_and_rounded_to_the_nearest() {
        for (field, unit, nanos) in [
            ("0.30000000000000004", None, 300_000_000),
            ("0.29999999999999993", None, 300_000_000),
            ("0.9999999999", None, 1_000_000_000),
            ("5.551115123125783e-17", None, 0),
            (".5", None, 500_000_000),
            ("5.", None, 5_000_000_000),
            ("-1.5", None, -1_500_000_000),
            ("1700000000.123456789", None, 1_700_000_000_123_456_789),
            ("1.700000000123456789E+09", None, 1_700_000_000_123_456_789),
            ("0.30000000000000004", Some(Unit::Ms), 300_000),
            ("1.5", Some(Unit::Us), 1500),
            ("12.0", Some(Unit::Ns), 12),
            (
                "46082.500011574",
                Some(Unit::Days),
                3_981_528_001_000_000_000,
            ),
            ("20260301", Some(Unit::S), 20_260_301_000_000_000),
            ("20260301120000", Some(Unit::Us), 20_260_301_120_000_000),
        ] {
            assert_eq!(read(field, unit).unwrap().as_nanosecond(), nanos, "{field}");
        }
    }

    #[test]
    fn every_spelling_of_a_date_gives_the_same_instant() {
        let nine: Timestamp = "2026-03-01T09:00:00Z".parse().unwrap();
        for field in [
            "2026-03-01 09:00",
            "2026-03-01  9:00:00",
            "2026/03/01 09:00:00",
            "2026-03-01t09:00:00z",
            "2026-03-01 09:00:00 Z",
            "2026-03-01 09:00:00 UTC",
            "2026-03-01 09:00:00GMT",
            "2026-03-01 09:00:00,000",
            "2026-03-01 09:00:00.000000000004",
            "2026-03-01 10:00:00 +0100",
            "2026-03-01 10:00:00+01",
            "2026-03-01 10:00:00 +01",
            "2026-03-01 10:00:00.0 +01:00",
            "2026-03-01 10:00:00 UTC+01:00",
            "2026-03-01 10:00:00 +0100 CET",
            "2026-03-01 09:00:00 +0000 UTC",
            "2026-03-01 05:30:00 -0330",
            "2026-03-01T10:00:00+01:00[Europe/Berlin]",
            "20260301T090000Z",
            "20260301 090000",
            "20260301100000+0100",
        ] {
            assert_eq!(read(field, None).unwrap(), nine, "{field}");
        }
    }

    #[test]
    fn digits_that_could_be_a_date_are_one_only_if_the_unit_says_so() {
        for (field, date) in [
            ("20260301", "2026-03-01T00:00:00Z"),
            ("2026030112", "2026-03-01T12:00:00Z"),
            ("202603011230", "2026-03-01T12:30:00Z"),
            ("20260301123005", "2026-03-01T12:30:05Z"),
            ("20260301123005.25", "2026-03-01T12:30:05.25Z"),
            ("20260301123005250", "2026-03-01T12:30:05.25Z"),
        ] {
            let message = read(field, None).unwrap_err().to_string();
            assert!(message.contains("the date 2026-03-01"), "{message}");
            assert!(message.contains("--unit date or --unit s"), "{message}");
            assert_eq!(read(field, Some(Unit::Date)).unwrap().to_string(), date);
        }
        for field in ["20260230", "20260301.5", "202603011", "12"] {
            assert!(read(field, Some(Unit::Date)).is_err(), "{field}");
        }
    }

    #[test]
    fn a_time_whose_meaning_is_unclear_is_refused() {
        for field in [
            "",
            "NaN",
            "inf",
            "1e400",
            "1,250",
            "12:00:00",
            "03/04/2026",
            "2026-02-30",
            "2026-03-0é",
            "2026-03-01 01:00:00 PM",
            "2026-03-01 12:00:00 CST",
            "2026-03-01 12:00:00 UTC +0100",
            "2026-03-01 12:00:00.1 5",
            "2026-03-01 12:00.5",
            "2026-03-01T12:00:00[Europe/Berlin]",
        ] {
            assert!(read(field, None).is_err(), "{field}");
        }
    }
}
