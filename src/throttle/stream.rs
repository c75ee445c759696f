//! A stream that pays for each item.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;
use pin_project_lite::pin_project;

use super::limits::Throttle;
use super::pacer::Pacer;

pin_project! {
    /// A stream whose items each wait for a permit. Under `blocked` it waits for another policy.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> Result<(), tickgate::Error> {
    /// use futures::StreamExt;
    /// use tickgate::{Clock, Limiter, ThrottledStream};
    ///
    /// let clock = Clock::tokio();
    /// let limiter = Limiter::with_clock("leaky_bucket 10/s".parse()?, clock.clone());
    /// let items = ThrottledStream::new(futures::stream::iter(0..3), limiter);
    /// let times: Vec<_> = items.map(|_| clock.now().as_millis()).collect().await;
    /// assert_eq!(times, [0, 100, 200]);
    /// # Ok(())
    /// # }
    /// ```
    pub struct ThrottledStream<S: Stream> {
        #[pin]
        inner: S,
        item: Option<S::Item>,
        pacer: Pacer,
    }
}

impl<S: Stream> ThrottledStream<S> {
    /// Takes a limiter, an `Arc` of one that others share, or a [`Throttle`].
    pub fn new(inner: S, limits: impl Into<Throttle>) -> Self {
        Self {
            inner,
            item: None,
            pacer: Pacer::new(limits.into(), 1),
        }
    }
}

impl<S: Stream> Stream for ThrottledStream<S> {
    type Item = S::Item;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<S::Item>> {
        let this = self.project();
        // The item comes first, so that a stream that is idle or has ended waits for no permit.
        if this.item.is_none() {
            *this.item = ready!(this.inner.poll_next(context));
        }
        if this.item.is_some() && ready!(this.pacer.poll_spend(context, 1, |_| ((), 1))).is_err() {
            return Poll::Pending;
        }
        Poll::Ready(this.item.take())
    }
}

impl<S: Stream> fmt::Debug for ThrottledStream<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ThrottledStream")
            .field(&self.pacer.throttle)
            .finish()
    }
}
