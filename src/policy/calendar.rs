//! Days, weeks, months and years in a time zone, as numbered windows.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Mutex, PoisonError};

use jiff::civil::{Date, date};
use jiff::tz::{AmbiguousOffset, TimeZone};
use jiff::{Span, Timestamp};

use crate::error::{Error, bail};
use crate::time::Nanos;

/// Window 0 starts on this date. It is a Monday, and before the clock's zero in every zone.
const ORIGIN: Date = date(1968, 1, 1);

/// How often a [`Policy::calendar_window`](crate::Policy::calendar_window) starts afresh.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CalendarPeriod {
    /// At midnight.
    Day,
    /// At the start of Monday.
    Week,
    /// At the start of the first of the month.
    Month,
    /// At the start of 1 January.
    Year,
}

impl CalendarPeriod {
    /// The fewest days that it has, and the most.
    const fn days(self) -> (u64, u64) {
        match self {
            Self::Day => (1, 1),
            Self::Week => (7, 7),
            Self::Month => (28, 31),
            Self::Year => (365, 366),
        }
    }
}

impl fmt::Display for CalendarPeriod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Day => "day",
            Self::Week => "week",
            Self::Month => "month",
            Self::Year => "year",
        })
    }
}

/// A time zone that is loaded once and kept for the life of the process, so that a policy can be
/// `Copy`. Only zones that exist are kept, and there are about 600.
#[derive(Clone, Copy, Debug)]
struct Zone(&'static (String, TimeZone));

impl Zone {
    fn named(name: &str) -> Result<Self, Error> {
        static ZONES: Mutex<BTreeMap<String, Zone>> = Mutex::new(BTreeMap::new());
        // UTC works on a host that has no time zone database.
        let is_utc = name.eq_ignore_ascii_case("UTC");
        let found = is_utc.then_some(TimeZone::UTC);
        let found = found.or_else(|| TimeZone::get(name).ok());
        let Some((name, rules)) = found.and_then(|zone| Some((zone.iana_name()?.to_owned(), zone)))
        else {
            if jiff::tz::db().is_definitively_empty() {
                bail!(
                    InvalidPolicy,
                    "cannot look up the time zone {name:?}, because this host has no time zone \
                     database; install tzdata, or turn on jiff's feature `tzdb-bundle-always`"
                );
            }
            bail!(
                InvalidPolicy,
                "unknown time zone {name:?}; write an IANA name such as `Europe/Berlin`, \
                 `America/New_York` or `UTC`"
            );
        };
        let mut zones = ZONES.lock().unwrap_or_else(PoisonError::into_inner);
        let keep = |name: &String| Self(Box::leak(Box::new((name.clone(), rules))));
        Ok(*zones.entry(name).or_insert_with_key(keep))
    }

    fn name(self) -> &'static str {
        &self.0.0
    }

    fn rules(self) -> &'static TimeZone {
        &self.0.1
    }

    /// The first instant of `day`. Where the clocks jump over its midnight, that is the jump.
    fn start_of(self, day: Date) -> Option<Timestamp> {
        let midnight = self.rules().to_ambiguous_timestamp(day.into());
        let earlier = midnight.earlier().ok()?;
        match midnight.offset() {
            AmbiguousOffset::Gap { .. } => {
                Some(self.rules().following(earlier).next()?.timestamp())
            }
            _ => Some(earlier),
        }
    }
}

impl PartialEq for Zone {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Eq for Zone {}

impl Hash for Zone {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name().hash(state);
    }
}

/// The windows of one period in one zone, with the clock's zero as the Unix epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Calendar {
    period: CalendarPeriod,
    zone: Zone,
}

impl Calendar {
    pub fn new(period: CalendarPeriod, zone: &str) -> Result<Self, Error> {
        Zone::named(zone).map(|zone| Self { period, zone })
    }

    /// The length of the longest window, if the clocks do not change in it.
    pub const fn longest(self) -> Nanos {
        Nanos::DAY.times(self.period.days().1)
    }

    /// A bound on how much a change of the clocks shortens or lengthens a window.
    pub fn clock_change(self) -> Nanos {
        Nanos(self.longest().0 / 2).min(Nanos::DAY)
    }

    /// A bound on how many windows a span of this length touches.
    pub fn most_windows_in(self, span: Nanos) -> u64 {
        let shortest = Nanos::DAY.times(self.period.days().0);
        (span + self.clock_change()).0.div_ceil(shortest.0) + 1
    }

    /// The first reading in a window, or the nearest reading that there is. A day that the zone
    /// skipped starts when the next one does.
    #[cold]
    #[inline(never)]
    pub fn start_of(self, window: u64) -> Nanos {
        let start = || {
            let count = i64::try_from(window).ok()?;
            let since_origin = match self.period {
                CalendarPeriod::Day => Span::new().try_days(count),
                CalendarPeriod::Week => Span::new().try_weeks(count),
                CalendarPeriod::Month => Span::new().try_months(count),
                CalendarPeriod::Year => Span::new().try_years(count),
            };
            let day = ORIGIN.checked_add(since_origin.ok()?).ok()?;
            u64::try_from(self.zone.start_of(day)?.as_nanosecond().max(0)).ok()
        };
        Nanos(start().unwrap_or(u64::MAX))
    }

    /// The last window that has started by `time`.
    #[cold]
    #[inline(never)]
    pub fn window_at(self, time: Nanos) -> u64 {
        let instant = Timestamp::from_nanosecond(time.0.into()).unwrap_or(Timestamp::MAX);
        let day = self.zone.rules().to_datetime(instant).date();
        let days = day.duration_since(ORIGIN).as_hours() as u64 / 24;
        let years = (day.year() - ORIGIN.year()) as u64;
        let window = match self.period {
            CalendarPeriod::Day => days,
            CalendarPeriod::Week => days / 7,
            CalendarPeriod::Month => years * 12 + day.month() as u64 - 1,
            CalendarPeriod::Year => years,
        };
        // Clocks that go back over midnight show the old date again, but its window is over.
        window + u64::from(self.start_of(window + 1) <= time)
    }
}

impl fmt::Display for Calendar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} zone {}", self.period, self.zone.name())
    }
}
