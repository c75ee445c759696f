use std::hint::black_box;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use super::lone;
use crate::decision::Decision;
use crate::{Charge, all};

/// The future of one charge. It is written out so that its first poll inlines like `try_acquire`,
/// and the wait is boxed so that it is small and quick to make when there is none.
pub(super) struct Acquire<'a> {
    charge: Charge<'a>,
    max_wait: Duration,
    wait: Option<Pin<Box<dyn Future<Output = Decision> + Send + 'a>>>,
}

impl<'a> Acquire<'a> {
    #[inline(always)]
    pub fn new(charge: Charge<'a>, max_wait: Duration) -> Self {
        Self {
            charge,
            max_wait,
            wait: None,
        }
    }
}

impl Future for Acquire<'_> {
    type Output = Decision;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Decision> {
        let (charge, max_wait) = (self.charge, self.max_wait);
        if self.wait.is_none() {
            match charge.take() {
                Ok(grant) => return Poll::Ready(Ok(grant)),
                Err(denied) if !denied.clears_within(max_wait) => return Poll::Ready(Err(denied)),
                Err(_) => {}
            }
        }
        let wait = self.wait.get_or_insert_with(|| {
            Box::pin(async move { lone(all([charge]).wait(max_wait).await) })
        });
        // Hidden for the reason given in `Limit::decide`.
        black_box(wait.as_mut().poll(context))
    }
}
