//! Splits a CSV file into a header and rows.
//!
//! The csv crate accepts any text, so a stray quote or separator would silently join rows or shift
//! columns. The checks here make each of those an error.

use anyhow::{Context, Result, anyhow, bail, ensure};
use csv::{ReaderBuilder, StringRecord, Trim};

use crate::time::is_time;

/// How far down the header may be, under a title or notes.
const HEADER_WITHIN: usize = 20;

pub struct Table<'a> {
    text: &'a str,
    separator: char,
    header: StringRecord,
    /// How many records lie above the header.
    titles: usize,
    time_column: usize,
}

/// A record, with the text that it was read from and that text's offset in the file.
struct Row<'a> {
    fields: StringRecord,
    source: &'a str,
    offset: usize,
}

impl<'a> Table<'a> {
    /// The header is the first row to name the time column, and the separator is what makes it so.
    pub fn new(bytes: &'a [u8], time: &str) -> Result<Self> {
        let text = str::from_utf8(bytes).map_err(|error| {
            let line = line_at(bytes, error.valid_up_to());
            anyhow!("line {line} is not UTF-8; save the file as \"CSV UTF-8\"")
        })?;
        let text = text.trim_start_matches('\u{feff}');
        for separator in [',', ';', '\t', '|'] {
            for (titles, row) in rows(text, separator).take(HEADER_WITHIN).enumerate() {
                let header = row?.fields;
                if let Some(time_column) = header.iter().position(|field| same_name(field, time)) {
                    return Ok(Self {
                        text,
                        separator,
                        header,
                        titles,
                        time_column,
                    });
                }
            }
        }
        let first = text.lines().next().unwrap_or_default();
        let first: String = first.chars().take(200).collect();
        bail!(
            "no column is named {time:?}; name the time column with --time. The first line is {first:?}"
        )
    }

    pub fn column(&self, name: &str) -> Result<usize> {
        let header = &self.header;
        let mut matches = (0..header.len()).filter(|&index| same_name(&header[index], name));
        match (matches.next(), matches.next()) {
            (Some(index), None) => Ok(index),
            (None, _) => bail!(
                "no column is named {name:?}; the header has {:?}",
                Vec::from_iter(header)
            ),
            _ => bail!("two columns are named {name:?}; rename one"),
        }
    }

    /// Calls `read` with each row that is not blank, and adds the line to any error.
    ///
    /// `last_read` is the rightmost column that `read` looks at. Every row that it gets reaches it.
    pub fn for_each_row(
        &self,
        last_read: usize,
        mut read: impl FnMut(&StringRecord) -> Result<()>,
    ) -> Result<()> {
        let mut first_length = None;
        for (index, row) in rows(self.text, self.separator).enumerate() {
            let Row {
                fields,
                source,
                offset,
            } = row?;
            let mut check_and_read = || {
                if index < self.titles {
                    ensure!(
                        !source
                            .split(['\r', '\n'])
                            .any(|line| self.is_like_a_row(line)),
                        "it looks like a request, but lies above the header; move or remove it"
                    );
                    return Ok(());
                }
                self.check_quotes(source)?;
                if index == self.titles || filled(&fields) == 0 {
                    return Ok(());
                }
                self.check_length(
                    &fields,
                    *first_length.get_or_insert(fields.len()),
                    last_read,
                )?;
                read(&fields)
            };
            check_and_read()
                .with_context(|| format!("line {}", line_at(self.text.as_bytes(), offset)))?;
        }
        Ok(())
    }

    /// A field too many or too few may have shifted the others into the wrong columns.
    fn check_length(
        &self,
        row: &StringRecord,
        first_length: usize,
        last_read: usize,
    ) -> Result<()> {
        let (length, named) = (row.len(), filled(&self.header));
        if length < named.max(last_read + 1) {
            bail!(
                "{:?} is missing; give the row all {named} fields, even empty ones",
                &self.header[length]
            );
        }
        ensure!(
            filled(row) <= self.header.len(),
            "it has more fields than the header; quote any that hold the separator"
        );
        // Empty fields at the end are harmless if every row has them, or if the last column is one
        // that is read. That column is never empty, so nothing can have been shifted into it.
        ensure!(
            length == first_length || filled(row) == last_read + 1 && named <= last_read + 1,
            "it has {length} fields, and the first row has {first_length}; \
             quote any that hold the separator"
        );
        Ok(())
    }

    fn check_quotes(&self, source: &str) -> Result<()> {
        const FIX: &str = "remove the quote, or quote the whole field and double the quotes in it";
        let mut rest = source;
        loop {
            if let Some(quoted) = rest.strip_prefix('"') {
                rest = after_closing_quote(quoted)
                    .map(|after| after.trim_start_matches(' '))
                    .filter(|after| after.is_empty() || after.starts_with(self.separator))
                    .with_context(|| {
                        format!("a field starts with a quote, but does not end with one; {FIX}")
                    })?;
            }
            match rest.split_once(self.separator) {
                Some((_, next)) => rest = next,
                None => break,
            }
        }
        // Two stray quotes make one valid field out of all the rows between them.
        let mut lines = source.split(['\r', '\n']);
        let first_is_whole = lines.next().is_some_and(|line| self.has_every_column(line));
        ensure!(
            !(first_is_whole && lines.any(|line| self.is_like_a_row(line))),
            "a quoted field runs on over lines that look like requests; \
             remove the quote if it is stray, or else the field's line breaks"
        );
        Ok(())
    }

    fn has_every_column(&self, line: &str) -> bool {
        line.split(self.separator).count() >= filled(&self.header)
    }

    fn is_like_a_row(&self, line: &str) -> bool {
        let time = line.split(self.separator).nth(self.time_column);
        self.has_every_column(line)
            && time.is_some_and(|time| is_time(time.trim_matches([' ', '"'])))
    }
}

fn rows(text: &str, separator: char) -> impl Iterator<Item = csv::Result<Row<'_>>> {
    let mut reader = ReaderBuilder::new()
        .delimiter(separator as u8)
        .has_headers(false)
        .flexible(true)
        .trim(Trim::All)
        .from_reader(text.as_bytes());
    std::iter::from_fn(move || {
        let start = reader.position().byte() as usize;
        let fields = reader.records().next()?;
        let end = reader.position().byte() as usize;
        // csv's position lies before any blank lines, and before the `\n` of a `\r\n`.
        let source = text[start..end].trim_start_matches(['\r', '\n']);
        let (offset, source) = (end - source.len(), source.trim_end_matches(['\r', '\n']));
        Some(fields.map(|fields| Row {
            fields,
            source,
            offset,
        }))
    })
}

/// A doubled quote stands for one in the field's text, and does not close the field.
fn after_closing_quote(mut quoted: &str) -> Option<&str> {
    loop {
        let (_, after) = quoted.split_once('"')?;
        match after.strip_prefix('"') {
            Some(rest) => quoted = rest,
            None => return Some(after),
        }
    }
}

/// The number of fields up to the last that is not empty.
fn filled(row: &StringRecord) -> usize {
    row.len()
        - row
            .iter()
            .rev()
            .take_while(|field| field.is_empty())
            .count()
}

/// Lines end with `\n`, `\r\n` or `\r`.
fn line_at(bytes: &[u8], offset: usize) -> usize {
    let ends_line = |&index: &usize| {
        matches!(bytes[index..], [b'\n' | b'\r', ..]) && !bytes[index..].starts_with(b"\r\n")
    };
    1 + (0..offset).filter(ends_line).count()
}

fn same_name(field: &str, name: &str) -> bool {
    field.to_lowercase() == name.trim().to_lowercase()
}
