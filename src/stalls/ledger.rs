//! What one key has been granted and has given back, and whether the policy allows it.

use std::time::Duration;

use super::model::{Model, Shape};

#[derive(Clone)]
struct Booking {
    start: Duration,
    cost: u64,
    /// The latest time at which its refund can have taken effect.
    refunded_by: Option<Duration>,
}

#[derive(Clone)]
pub(super) struct Ledger {
    /// The policy, with nothing booked.
    model: Model,
    bookings: Vec<Booking>,
}

impl Ledger {
    pub fn new(model: Model) -> Self {
        Self {
            model,
            bookings: Vec::new(),
        }
    }

    /// Returns the booking's number.
    pub fn record(&mut self, start: Duration, cost: u64) -> usize {
        self.bookings.push(Booking {
            start,
            cost,
            refunded_by: None,
        });
        self.bookings.len() - 1
    }

    /// For a refund that has returned by `now`. A bucket may put it off while reservations are ahead.
    pub fn refund(&mut self, number: usize, now: Duration) {
        let last_start = self.bookings.iter().map(|booking| booking.start).max();
        self.bookings[number].refunded_by = last_start.max(Some(now));
    }

    pub fn is_never_over(&self) -> bool {
        let kept = self
            .bookings
            .iter()
            .filter(|booking| booking.refunded_by.is_none());
        if self.model.is_bucket() {
            let is_within = |first: &Booking| {
                kept.clone()
                    .all(|last| last.start < first.start || self.is_span_within(first, last))
            };
            return kept.clone().all(is_within);
        }
        let mut model = self.model.clone();
        kept.for_each(|booking| _ = model.record(booking.start, booking.cost));
        model.is_never_over()
    }

    /// A bucket's bound on a span counts the permits taken, less those given back.
    fn is_span_within(&self, first: &Booking, last: &Booking) -> bool {
        let span = first.start..=last.start;
        let net = |booking: &Booking| match booking.refunded_by {
            None if span.contains(&booking.start) => i128::from(booking.cost),
            Some(by) if booking.start < first.start && by >= first.start => {
                -i128::from(booking.cost)
            }
            _ => 0,
        };
        let at_once = match self.model.shape {
            Shape::Token { burst } => burst,
            // A leaky bucket lets its last call through whole.
            _ => {
                let at_end = self
                    .bookings
                    .iter()
                    .filter(|booking| booking.start == last.start);
                at_end.map(|booking| booking.cost).fold(0, u64::max)
            }
        };
        let beyond = self.bookings.iter().map(net).sum::<i128>() - i128::from(at_once);
        // A bucket resolves time to a microsecond.
        let length = (last.start - first.start).as_nanos() + 1000;
        beyond * self.model.period.as_nanos() as i128
            <= length as i128 * i128::from(self.model.amount)
    }
}
