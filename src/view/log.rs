//! A look at a log or slices, which is a look at the ring as well as the word.

use super::{Intent, View};
use crate::algorithm::{Algorithm, Held, Log, LogOver, Refund, Request, Standing, Verdict};
use crate::decision::Decision;
use crate::ring::Ring;
use crate::state::Step;

impl<'a> View<'a> {
    #[inline(always)]
    fn unpack_log<'b>(self, log: &'b Log) -> (Ring<'a>, LogOver<'b, Ring<'a>>, Held) {
        let ring = self.terms.ring(self.gate.index);
        let log = log.over(ring);
        (ring, log, log.unpack(self.seen.state(), self.now))
    }

    /// Makes its own swap, since it must look at the ring once more after that.
    #[inline(always)]
    pub fn apply_on_ring(self, rule: &Log, request: Request, intent: Intent) -> Step<Decision> {
        let (ring, log, held) = self.unpack_log(rule);
        let verdict = log.decide(held, request);
        let handover = match verdict {
            Verdict::Book { booked, .. } if intent == Intent::Take => {
                Some(log.handover(held, booked))
            }
            _ => None,
        };
        // A booking in the newest entry leaves this check to its swap.
        if !matches!(handover, Some(None)) && (self.has_moved() || log.has_come_round(held)) {
            return Step::Again;
        }
        if let Some(Some(handover)) = handover {
            ring.record(handover);
        }
        match self.carry_out(&log, held, verdict, request, intent) {
            Step::Swap(next, _) if !self.gate.word.swap(self.seen, next) => Step::Lost,
            Step::Swap(..) if log.has_come_round(held) && self.may_be_over(rule) => Step::Again,
            Step::Swap(_, decision) | Step::Leave(decision) => Step::Leave(decision),
            step => step,
        }
    }

    /// What was read from a ring is good only if the word has not moved since.
    #[inline(always)]
    fn has_moved(self) -> bool {
        self.gate.word.load() != self.seen
    }

    /// After a swap that may have met the same word over a fuller log. Such a call stays charged,
    /// and stands only if the log has room for it as of its reading.
    #[cold]
    fn may_be_over(mut self, rule: &Log) -> bool {
        if !self.gate.shared.ledger.is_open() {
            return false;
        }
        let generation = self.seen.generation();
        loop {
            self.seen = self.gate.word.load();
            if self.seen.is_claimed() || self.seen.generation() != generation {
                return true;
            }
            let (_, log, held) = self.unpack_log(rule);
            if !self.has_moved() && !log.has_come_round(held) {
                return !log.is_within(held);
            }
        }
    }

    pub(super) fn standing_on_ring(self, rule: &Log) -> Option<Standing> {
        let (_, log, held) = self.unpack_log(rule);
        (!self.has_moved() && !log.has_come_round(held)).then(|| log.standing(held))
    }

    pub(super) fn refund_on_ring(self, rule: &Log, refund: Refund) -> Step<()> {
        let (ring, log, held) = self.unpack_log(rule);
        let release = log.release(held, refund.booking);
        if self.has_moved() {
            return Step::Again;
        }
        if let Some(release) = release {
            ring.release(release, refund.amount);
        }
        Step::Leave(())
    }

    pub(super) fn reset_on_ring(self, rule: &Log) -> Step<()> {
        let (ring, log, held) = self.unpack_log(rule);
        let release = log.release_from(held, 0);
        if self.has_moved() {
            return Step::Again;
        }
        ring.release_all(release);
        Step::Leave(())
    }
}
