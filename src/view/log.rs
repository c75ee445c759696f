//! A look at a log or slices, which is a look at the ring as well as the word.

use std::hint::black_box;

use super::{Intent, View};
use crate::algorithm::{Algorithm, Held, Log, LogOver, Refund, Request, Standing, Verdict};
use crate::decision::Decision;
use crate::gate::Gate;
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
        if !matches!(handover, Some(None)) && self.is_stale(&log, held) {
            return Step::Again;
        }
        if let Some(Some(handover)) = handover {
            ring.record(handover);
        }
        match self.carry_out(&log, held, verdict, request, intent) {
            Step::Swap(next, _) if !self.gate.word.swap(self.seen, next) => Step::Lost,
            // The swap may have met the same word over a fuller log.
            Step::Swap(_, Ok(grant))
                if log.has_come_round(held) && self.gate.shared.ledger.is_open() =>
            {
                // Hidden for the reason given in `Limit::copied`.
                Gate {
                    shared: black_box(self.gate.shared),
                    ..self.gate
                }
                .give_back(black_box(grant.receipt), request.cost);
                Step::Again
            }
            Step::Swap(_, decision) | Step::Leave(decision) => Step::Leave(decision),
            step => step,
        }
    }

    /// What was read from a ring is good only if the word has not moved since.
    #[inline(always)]
    fn is_stale(self, log: &LogOver<'_, Ring<'_>>, held: Held) -> bool {
        self.gate.word.load() != self.seen || log.has_come_round(held)
    }

    pub(super) fn standing_on_ring(self, rule: &Log) -> Option<Standing> {
        let (_, log, held) = self.unpack_log(rule);
        (!self.is_stale(&log, held)).then(|| log.standing(held))
    }

    pub(super) fn refund_on_ring(self, rule: &Log, refund: Refund) -> Step<()> {
        let (ring, log, held) = self.unpack_log(rule);
        let release = log.release(held, refund.booking);
        if self.is_stale(&log, held) {
            return Step::Again;
        }
        if let Some(release) = release {
            ring.release(release, refund.amount);
        }
        Step::Leave(())
    }

    pub(super) fn reset_on_ring(self, rule: &Log) -> Step<()> {
        let (ring, log, held) = self.unpack_log(rule);
        let (release, skip) = (log.release_from(held, 0), log.skip_reservations(held));
        if self.is_stale(&log, held) {
            return Step::Again;
        }
        ring.release_all(release);
        skip.into_iter().for_each(|skipped| ring.skip_to(skipped));
        Step::Leave(())
    }
}
