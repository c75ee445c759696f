//! The model of a limit that is also settled, paused and changed, for calls that do not reserve.

use std::time::Duration;

use super::model::{Model, Shape};

/// A call that the account admitted.
#[derive(Clone, Copy)]
pub struct Entry {
    /// Its number in the model, which only a window or a log keeps.
    number: usize,
    /// How many times the account had started afresh.
    era: u64,
    cost: u64,
}

pub struct Account {
    /// The policy, and for a window or a log, the calls since it last started afresh.
    pub model: Model,
    now: Duration,
    /// What a bucket is short of. A permit is the period's nanoseconds, and each nanosecond pays
    /// off the amount.
    debt: u128,
    /// The end of the last pause, until a token bucket has resumed from it.
    pause: Option<Duration>,
    /// When a fixed window opened.
    opening: Option<Duration>,
    era: u64,
}

impl Account {
    pub fn new(model: Model) -> Self {
        Self {
            model,
            now: Duration::ZERO,
            debt: 0,
            pause: None,
            opening: None,
            era: 0,
        }
    }

    fn units(&self, permits: u64) -> u128 {
        u128::from(permits) * self.model.period.as_nanos()
    }

    fn paid_in(&self, time: Duration) -> u128 {
        time.as_nanos() * u128::from(self.model.amount)
    }

    /// The debt of a token bucket that was empty when the pause ended.
    fn debt_if_resumed(&self) -> u128 {
        let (Shape::Token { burst }, Some(end)) = (self.model.shape, self.pause) else {
            return 0;
        };
        let paid = self.paid_in(self.now.saturating_sub(end));
        self.units(burst).saturating_sub(paid)
    }

    fn pause_left(&self) -> Duration {
        self.pause.unwrap_or_default().saturating_sub(self.now)
    }

    fn start_afresh(&mut self) {
        self.model = Model::new(self.model.shape, self.model.amount, self.model.period);
        (self.opening, self.era) = (None, self.era + 1);
    }

    /// Forgets a pause that has no more effect, and a fixed window that has ended or is empty.
    fn tidy(&mut self) {
        if self.pause_left().is_zero() && self.debt >= self.debt_if_resumed() {
            self.pause = None;
        }
        let is_over = |opening| {
            opening + self.model.period <= self.now || self.model.reset_after(self.now).is_zero()
        };
        if self.opening.is_some_and(is_over) {
            self.start_afresh();
        }
    }

    pub fn advance(&mut self, time: Duration) {
        self.debt = self.debt.saturating_sub(self.paid_in(time));
        self.now += time;
        self.tidy();
    }

    /// How long until a cost from 1 to the largest passes.
    pub fn wait(&self, cost: u64) -> Duration {
        let pause = self.pause_left();
        let excess = match self.model.shape {
            Shape::Token { burst } => self.debt.saturating_sub(self.units(burst - cost)),
            Shape::Leaky { .. } => self.debt,
            _ => {
                let then = self.now + pause;
                let wait = pause
                    + self
                        .model
                        .clone()
                        .reserve(then, cost, Duration::MAX)
                        .unwrap();
                // A fixed window keeps its end when the call that opened it is refunded.
                let end = |opening: Duration| (opening + self.model.period - self.now).max(pause);
                return self.opening.map_or(wait, |opening| wait.min(end(opening)));
            }
        };
        pause.max(Duration::from_nanos(
            excess.div_ceil(self.model.amount.into()) as u64,
        ))
    }

    pub fn take(&mut self, cost: u64) -> Entry {
        let mut number = 0;
        if self.model.is_bucket() {
            self.debt = (self.debt + self.units(cost)).max(self.debt_if_resumed());
        } else {
            number = self.model.record(self.now, cost);
        }
        if self.model.shape == Shape::Fixed {
            self.opening.get_or_insert(self.now);
        }
        self.tidy();
        let era = self.era;
        Entry { number, era, cost }
    }

    /// Only a bucket's true cost may be above the estimate.
    pub fn settle(&mut self, entry: Entry, true_cost: u64) {
        if self.model.is_bucket() {
            self.debt = (self.debt + self.units(true_cost)).saturating_sub(self.units(entry.cost));
        } else if entry.era == self.era {
            self.model.amend(entry.number, true_cost);
        }
        self.tidy();
    }

    pub fn pause_for(&mut self, length: Duration) {
        if !length.is_zero() {
            self.pause = self.pause.max(Some(self.now + length));
        }
    }

    pub fn reset(&mut self) {
        (self.debt, self.pause) = (0, None);
        self.start_afresh();
    }
}
