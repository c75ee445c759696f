//! Reads requests from a CSV file.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;

use crate::number::parse_cost;
use crate::table::Table;
use crate::time::{Times, Unit};

#[derive(clap::Args)]
pub struct Columns {
    /// The column of times: ISO 8601, such as 2026-03-01 12:00:00.25, or numbers
    #[arg(long, value_name = "COLUMN", default_value = "timestamp")]
    time: String,
    /// What the times count, if they are numbers [default: s, unless they could be dates]
    #[arg(long)]
    unit: Option<Unit>,
    /// The column of costs [default: each request costs 1]
    #[arg(long, value_name = "COLUMN")]
    cost: Option<String>,
    /// The column of keys, such as users, each of which gets its own limit
    #[arg(long, value_name = "COLUMN")]
    key: Option<String>,
}

#[derive(Debug, PartialEq)]
pub struct Request {
    /// Since the earliest request.
    pub time: Duration,
    pub cost: u64,
    /// Keys are numbered from zero, in the order of the file.
    pub key: usize,
}

/// Returns at least one request, in order of time.
pub fn read(bytes: &[u8], columns: &Columns) -> Result<Vec<Request>> {
    let table = Table::new(bytes, &columns.time)?;
    let column = |name: &Option<String>| name.as_ref().map(|name| table.column(name)).transpose();
    let time = table.column(&columns.time)?;
    let (cost, key) = (column(&columns.cost)?, column(&columns.key)?);
    let last_read = cost.max(key).unwrap_or(0).max(time);
    let (mut requests, mut keys, mut times) =
        (Vec::new(), HashMap::new(), Times::new(columns.unit));
    table.for_each_row(last_read, |row| {
        let time = times.read(&row[time])?;
        let cost = cost.map_or(Ok(1), |cost| parse_cost(&row[cost]))?;
        let name = key.map(|key| &row[key]);
        ensure!(
            name != Some(""),
            "the key is empty; fill it in, or remove the row"
        );
        let next = keys.len();
        let key = *keys.entry(name.map(str::to_owned)).or_insert(next);
        requests.push((time, cost, key));
        Ok(())
    })?;
    times.finish()?;
    requests.sort_by_key(|&(time, ..)| time);
    let &(zero, ..) = requests
        .first()
        .context("there are no rows under the header")?;
    let request = |(time, cost, key): (Timestamp, u64, usize)| {
        let time = time.duration_since(zero).unsigned_abs();
        ensure!(
            time.as_secs() < 100 * 366 * 86_400,
            "the times span over 100 years, from {zero}"
        );
        Ok(Request { time, cost, key })
    };
    requests.into_iter().map(request).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_text(text: &str) -> Result<Vec<Request>> {
        let (time, unit, cost) = ("time".into(), None, Some("cost".into()));
        read(
            text.as_bytes(),
            &Columns {
                time,
                unit,
                cost,
                key: None,
            },
        )
    }

    #[test]
    fn files_as_people_save_them_read_like_the_clean_one() {
        let request = |millis, cost| Request {
            time: Duration::from_millis(millis),
            cost,
            key: 0,
        };
        for text in [
            "time,cost\n10,1\n11.25,2\n",
            "time,cost\n40178,1\n40179.25,2\n",
            "time,cost\n1.7e9,1\n1700000001.25,2\n",
            "time,cost\n1E+01,1\n1.125e1,2.0E+00\n",
            "\u{feff}Time ; COST\r\n10 ; 1.0\r\n\r\n;\r\n\"11.25\";2;\r\n",
            "Traffic for March\n\ncost\ttime\n2\t1700000001.25\n1\t1700000000\n",
            "time,cost\n2026-03-01 23:59:59,1\n2026-03-02 00:00:00.2500000 UTC,2",
            "time,cost\n2026-03-01T12:00:00Z,1\n2026-03-01T13:00:01.25+01:00,2",
            "time,cost\r0.30000000000000004,1\r1.55,2\r",
            "time,cost,note\n10,1,,\n11.25,2,late,\n",
            "time,cost,\n10,1\n11.25,2,\n",
            "time,note,cost\n10,a 5\" disk,1\n11.25,\"say \"\"a, b\"\"\" ,2\n",
            "time,cost,note\n10,1,\"steps:\n1, 2\nand so on\"\n11.25,2,\"\"\n",
            "note,time,cost\r\n\"two\r\nlines\",10,1\r\n,11.25,2\r\n",
        ] {
            assert_eq!(
                read_text(text).unwrap(),
                [request(0, 1), request(1250, 2)],
                "{text:?}"
            );
        }
    }

    #[test]
    fn a_bad_file_is_refused_with_the_line_and_the_cause() {
        for (text, expected) in [
            (
                "time,cost\r\n1,1\r\n\r\nsoon,1\r\n",
                "line 4: cannot read \"soon\" as a time",
            ),
            (
                "time,cost\n03/04/2026 10:00,1",
                "line 2: cannot read \"03/04/2026 10:00\"",
            ),
            (
                "time,cost\n1,1.000",
                "line 2: cannot read \"1.000\" as a cost",
            ),
            ("time,cost\n1,1,000", "line 2: it has more fields"),
            ("time,cost\n1", "line 2: \"cost\" is missing"),
            ("time,cost\n1700000000000,1", "pass --unit"),
            ("time,cost\n0,1\n9000000000,1", "over 100 years"),
            ("time,cost\n", "no rows"),
            ("time,price\n1,1", "no column is named \"cost\""),
            ("time,cost,cost\n1,1,1", "two columns"),
            ("", "--time"),
            ("time,cost\n46082.5,1\n46083,1", "--unit days or --unit s"),
            ("time,cost\r1,1\r\rsoon,1", "line 4: cannot read"),
            ("time,cost,size\n1,1,9\n2,9", "line 3: \"size\" is missing"),
            ("time,cost,note\n1,1,\n2,1,000,", "line 3: it has 4 fields"),
            ("time,cost,note\n1,1,000,\n2,1,", "line 3: it has 3 fields"),
            ("time,cost,\n1,1,\n2,1,000,", "line 3: it has 4 fields"),
            ("time,cost\n\"1\"5,1", "line 2: a field starts with a quote"),
            (
                "time,cost,\"note\n1,1,a\"\n2,1,b",
                "line 1: a quoted field runs on",
            ),
            ("1,1\ntime,cost\n2,1", "line 1: it looks like a request"),
            (
                "time,cost\n20260301,1\n20260302,1",
                "line 2: 20260301 could be the date",
            ),
            (
                "time,cost\n2026-03-01,1\n12,1",
                "line 3: \"12\" follows \"2026-03-01\"",
            ),
            (
                "time,cost\n2026-03-01 12:00+01,1\n2026-03-01 12:01,1",
                "an offset, or none",
            ),
            ("time,cost\n1.70E+09,1\n1.70E+09,1", "rounded like 1.70E+09"),
        ] {
            let message = format!("{:#}", read_text(text).unwrap_err());
            assert!(message.contains(expected), "{text:?}: {message}");
        }
    }

    #[test]
    fn an_unclosed_quote_in_an_unused_column_is_refused_with_its_line() {
        // Whatever a later row holds, it must not pass for the end of the field.
        for later in ["plain", "\"", "\"open", "shut\"", "\"quoted\"", "\"\""] {
            for stray in [0, 1, 98, 99] {
                let note = |row| match row {
                    _ if row == stray => "\"oops",
                    99 => later,
                    _ => "plain",
                };
                let rows =
                    String::from_iter((0..100).map(|row| format!("{row},1,{}\n", note(row))));
                let error = read_text(&format!("time,cost,note\n{rows}")).unwrap_err();
                assert_eq!(error.to_string(), format!("line {}", stray + 2), "{later}");
                assert!(
                    error.root_cause().to_string().contains("quote"),
                    "{error:#}"
                );
            }
        }
    }

    #[test]
    fn stray_quotes_anywhere_give_an_error_or_the_same_requests() {
        let clean = "a,time,b,cost,c\nx,10,x,1,x\nx,11,,22,x\n,12,x,3,\nx,13,x,4,x\n";
        let expected = read_text(clean).unwrap();
        for second in 0..=clean.len() {
            for first in 0..=second {
                let mut text = clean.to_owned();
                text.insert(second, '"');
                if first < second {
                    text.insert(first, '"');
                }
                if let Ok(requests) = read_text(&text) {
                    assert_eq!(requests, expected, "{text:?}");
                }
            }
        }
    }
}
