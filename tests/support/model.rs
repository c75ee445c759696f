//! The rules, slowly and exactly: every booking is kept, and every question reads them all.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    Token {
        burst: u64,
    },
    Leaky {
        capacity: u64,
    },
    Fixed,
    Aligned,
    /// `starts` has the second at which each window starts, and `text` the period and the zone.
    Calendar {
        text: &'static str,
        starts: &'static [u64],
    },
    Sliding,
    Sliced {
        slices: u64,
    },
    Log,
}

/// The model's time. A bucket counts in 1/amount of a nanosecond, so that a permit takes a
/// whole `period` of them; the others count nanoseconds.
type Time = i128;

#[derive(Clone, Debug)]
pub struct Model {
    pub shape: Shape,
    pub amount: u64,
    pub period: Duration,
    /// Nanoseconds by which permits come back early, or late if negative.
    pub lenience: i128,
    /// In order of time.
    bookings: Vec<(Time, i128)>,
    /// In order of call, with those whose cost is now zero.
    recorded: Vec<(Time, i128)>,
}

impl Model {
    pub fn new(shape: Shape, amount: u64, period: Duration) -> Self {
        Self {
            shape,
            amount,
            period,
            lenience: 0,
            bookings: Vec::new(),
            recorded: Vec::new(),
        }
    }

    /// The policy's text form.
    pub fn text(&self) -> String {
        let rate = format!("{}/{}ns", self.amount, self.period.as_nanos());
        match self.shape {
            Shape::Token { burst } => format!("token_bucket {rate} burst {burst}"),
            Shape::Leaky { capacity } => format!("leaky_bucket {rate} capacity {capacity}"),
            Shape::Fixed => format!("fixed_window {rate}"),
            Shape::Aligned => format!("aligned_window {rate}"),
            Shape::Calendar { text, .. } => format!("calendar_window {}/{text}", self.amount),
            Shape::Sliding => format!("sliding_window {rate}"),
            Shape::Sliced { slices } => format!("sliced_window {rate} slices {slices}"),
            Shape::Log => format!("sliding_log {rate}"),
        }
    }

    pub fn max_cost(&self) -> u64 {
        match self.shape {
            Shape::Token { burst: size } | Shape::Leaky { capacity: size } => size,
            _ => self.amount,
        }
    }

    pub fn is_bucket(&self) -> bool {
        matches!(self.shape, Shape::Token { .. } | Shape::Leaky { .. })
    }

    fn scale(&self) -> i128 {
        if self.is_bucket() {
            self.amount.into()
        } else {
            1
        }
    }

    fn time(&self, duration: Duration) -> Time {
        duration.as_nanos().min(1 << 63) as i128 * self.scale()
    }

    fn duration(&self, time: Time) -> Duration {
        Duration::from_nanos(((time + self.scale() - 1) / self.scale()) as u64)
    }

    fn sum(&self, counts: impl Fn(Time) -> bool) -> i128 {
        self.bookings
            .iter()
            .filter(|(at, _)| counts(*at))
            .map(|(_, cost)| cost)
            .sum()
    }

    /// Whether `cost` may be used at `time`, with no booking after it.
    fn fits(&self, time: Time, cost: u64) -> bool {
        if self.bookings.last().is_some_and(|&(last, _)| last > time) {
            return false;
        }
        let time = time + self.lenience * self.scale();
        let (period, cost) = (self.period.as_nanos() as i128, i128::from(cost));
        let room = i128::from(self.max_cost()) - cost;
        // Whether the time since each booking has paid for all from it on, but for `credit`.
        let paid = |credit: i128| {
            let mut taken = 0;
            self.bookings.iter().rev().all(|(at, cost)| {
                taken += cost;
                (taken - credit) * period <= (time - at).max(0)
            })
        };
        match self.shape {
            Shape::Token { .. } => paid(room),
            Shape::Leaky { .. } => paid(0),
            Shape::Fixed => {
                let times = self.bookings.iter().map(|(at, _)| *at).chain([time]);
                let opening = times.reduce(|open, at| if at < open + period { open } else { at });
                self.sum(|at| Some(at) >= opening) <= room
            }
            Shape::Aligned => self.sum(|at| at / period == time / period) <= room,
            Shape::Calendar { starts, .. } => {
                let window =
                    |at| starts.partition_point(|&start| i128::from(start) * 1_000_000_000 <= at);
                let own = window(time);
                self.sum(|at| window(at) == own) <= room
            }
            Shape::Sliding => {
                let window = |back| self.sum(|at| at / period == time / period - back);
                window(1) * (period - time % period) <= (room - window(0)) * period
            }
            Shape::Sliced { slices } => {
                let slice = |at| at * i128::from(slices) / period;
                self.sum(|at| slice(at) + 1 + i128::from(slices) > slice(time)) <= room
            }
            Shape::Log => self.sum(|at| at + period > time) <= room,
        }
    }

    fn earliest(&self, now: Time, cost: u64) -> Time {
        first(now, self.time(Duration::MAX), |time| self.fits(time, cost))
    }

    pub fn passes(&self, now: Duration, cost: u64) -> bool {
        cost == 0 || (cost <= self.max_cost() && self.fits(self.time(now), cost))
    }

    /// Records a call that was admitted, whatever the rule says of it, and returns its number.
    pub fn record(&mut self, start: Duration, cost: u64) -> usize {
        self.recorded.push((self.time(start), cost.into()));
        self.amend(self.recorded.len() - 1, cost);
        self.recorded.len() - 1
    }

    /// Makes it as if a recorded call had always had this cost.
    pub fn amend(&mut self, number: usize, cost: u64) {
        self.recorded[number].1 = cost.into();
        self.bookings = self
            .recorded
            .iter()
            .copied()
            .filter(|(_, cost)| *cost > 0)
            .collect();
        self.bookings.sort_by_key(|(at, _)| *at);
    }

    /// Whether every booking fitted behind those before it, but for the rounding of its time. A
    /// fixed window is held only to twice its amount, for its openings are not recorded.
    pub fn is_never_over(&self) -> bool {
        let mut earlier = match self.shape {
            Shape::Fixed => Self::new(Shape::Log, 2 * self.amount, self.period),
            _ => Self::new(self.shape, self.amount, self.period),
        };
        earlier.lenience = self.is_bucket().into();
        self.bookings.iter().all(|&(at, cost)| {
            let fitted = earlier.fits(at, cost as u64);
            earlier.bookings.push((at, cost));
            fitted
        })
    }

    /// The delay, or else the wait, each rounded up to a nanosecond.
    pub fn reserve(
        &mut self,
        now: Duration,
        cost: u64,
        max_wait: Duration,
    ) -> Result<Duration, Option<Duration>> {
        if cost == 0 {
            return Ok(Duration::ZERO);
        }
        if cost > self.max_cost() {
            return Err(None);
        }
        let (now, mut patience) = (self.time(now), self.time(max_wait));
        if let Shape::Leaky { capacity } = self.shape {
            patience = patience.min(i128::from(capacity - cost) * self.period.as_nanos() as i128);
        }
        let start = self.earliest(now, cost);
        if start - now > patience {
            return Err(Some(self.duration(start - now - patience)));
        }
        self.bookings.push((start, cost.into()));
        self.recorded.push((start, cost.into()));
        Ok(self.duration(start - now))
    }

    pub fn available(&self, now: Duration) -> u64 {
        let too_much = |cost| !self.passes(now, cost as u64);
        first(0, i128::from(self.max_cost()) + 1, too_much) as u64 - 1
    }

    /// A limiter is as new when the largest cost passes.
    pub fn reset_after(&self, now: Duration) -> Duration {
        let now = self.time(now);
        self.duration(self.earliest(now, self.max_cost()) - now)
    }
}

/// The first number from `low` that passes a test which stays passed.
fn first(mut low: i128, mut high: i128, test: impl Fn(i128) -> bool) -> i128 {
    if test(low) {
        return low;
    }
    while low < high {
        let middle = low + (high - low) / 2;
        if test(middle) {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    low
}
