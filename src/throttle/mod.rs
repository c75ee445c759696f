//! Streams and byte pipes that go no faster than a limiter allows.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use std::{fmt, io};

use futures_core::Stream;
use pin_project_lite::pin_project;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::JoinHandle;
use tokio::time::Instant;

use crate::decision::Grant;
use crate::limiter::Limiter;
use crate::policy::Kind;

/// How often a throttle looks again at a limiter that is `blocked`.
const WHILE_BLOCKED: Duration = Duration::from_millis(100);

/// An older grant, used now, would come on top of all that the limiter has regained since.
const FRESH_FOR: Duration = Duration::from_millis(100);

/// Gets one grant after another.
struct Pacer {
    limiter: Arc<Limiter>,
    /// A task of its own, since a read or a `next` is often abandoned, and a waiter that nobody
    /// polls would hold up the queue.
    waiting: Option<JoinHandle<(Grant, Instant)>>,
}

impl Pacer {
    fn new(limiter: Arc<Limiter>) -> Self {
        Self {
            limiter,
            waiting: None,
        }
    }

    /// From one permit to `most`, which is not zero.
    fn poll_permits(&mut self, context: &mut Context<'_>, most: u64) -> Poll<Grant> {
        let waiting = match &mut self.waiting {
            Some(waiting) => waiting,
            None => match self.limiter.try_acquire(portion(&self.limiter, most)) {
                Ok(grant) => return Poll::Ready(grant),
                Err(_) => self
                    .waiting
                    .insert(tokio::spawn(acquire_patiently(self.limiter.clone(), most))),
            },
        };
        let outcome = ready!(Pin::new(waiting).poll(context));
        self.waiting = None;
        match outcome {
            Ok((grant, made)) if made.elapsed() <= FRESH_FOR => return Poll::Ready(grant),
            Ok((stale, _)) => self.limiter.refund(stale),
            // The task ended with its runtime.
            Err(_) => {}
        }
        context.waker().wake_by_ref();
        Poll::Pending
    }

    /// Lets `transfer` move some of `length` bytes, and pays for those that it did.
    fn poll_bytes(
        &mut self,
        context: &mut Context<'_>,
        length: usize,
        transfer: impl FnOnce(&mut Context<'_>, usize) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        if length == 0 {
            return transfer(context, 0);
        }
        let grant = ready!(self.poll_permits(context, length as u64));
        let outcome = transfer(context, grant.cost().min(length as u64) as usize);
        self.limiter.settle(
            grant,
            if let Poll::Ready(Ok(bytes)) = outcome {
                bytes as u64
            } else {
                0
            },
        );
        outcome
    }
}

impl Drop for Pacer {
    fn drop(&mut self) {
        self.waiting.iter().for_each(JoinHandle::abort);
    }
}

/// All that is there, but enough to be worth a system call, and so little of the burst that a
/// late timer spills nothing.
fn portion(limiter: &Limiter, most: u64) -> u64 {
    if most == 1 {
        return 1;
    }
    let policy = limiter.policy();
    let half = policy.max_cost() / 2;
    let portion = match (policy.0, policy.rate()) {
        (Kind::LeakyBucket { .. }, _) => half,
        (_, Some(rate)) => limiter
            .available()
            .max(half.min((u128::from(rate.amount()) / rate.period().as_millis()) as u64)),
        (_, None) => half,
    };
    portion.clamp(1, most)
}

async fn acquire_patiently(limiter: Arc<Limiter>, most: u64) -> (Grant, Instant) {
    loop {
        match limiter.acquire(portion(&limiter, most)).await {
            Ok(grant) => return (grant, Instant::now()),
            Err(denied) => tokio::time::sleep(denied.retry_after().unwrap_or(WHILE_BLOCKED)).await,
        }
    }
}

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
    /// Takes a limiter, or an `Arc` of one that others share.
    pub fn new(inner: S, limiter: impl Into<Arc<Limiter>>) -> Self {
        Self {
            inner,
            item: None,
            pacer: Pacer::new(limiter.into()),
        }
    }
}

impl<S: Stream> Stream for ThrottledStream<S> {
    type Item = S::Item;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<S::Item>> {
        let this = self.project();
        if this.item.is_none() {
            *this.item = ready!(this.inner.poll_next(context));
        }
        if this.item.is_some() {
            ready!(this.pacer.poll_permits(context, 1));
        }
        Poll::Ready(this.item.take())
    }
}

impl<S: Stream> fmt::Debug for ThrottledStream<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ThrottledStream")
            .field(&self.pacer.limiter)
            .finish()
    }
}

pin_project! {
    /// A reader or writer that pays a permit for each byte, in either direction. A buffer that
    /// is larger than the burst is moved in parts.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// use tickgate::{Clock, Limiter, ThrottledIo};
    /// use tokio::io::AsyncWriteExt;
    ///
    /// let clock = Clock::tokio();
    /// let limiter = Limiter::with_clock("1000/s burst 100".parse()?, clock.clone());
    /// ThrottledIo::new(tokio::io::sink(), limiter).write_all(&[0; 2100]).await?;
    /// assert_eq!(clock.now().as_secs(), 2);
    /// # Ok(())
    /// # }
    /// ```
    pub struct ThrottledIo<T> {
        #[pin]
        inner: T,
        reads: Pacer,
        writes: Pacer,
    }
}

impl<T> ThrottledIo<T> {
    /// Takes a limiter, or an `Arc` of one that others share.
    pub fn new(inner: T, limiter: impl Into<Arc<Limiter>>) -> Self {
        let limiter = limiter.into();
        Self {
            inner,
            reads: Pacer::new(limiter.clone()),
            writes: Pacer::new(limiter),
        }
    }

    /// The reader or writer itself. Nothing is buffered here.
    pub fn into_inner(self) -> T {
        self.inner
    }
}

impl<T: AsyncRead> AsyncRead for ThrottledIo<T> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.project();
        let read = this
            .reads
            .poll_bytes(context, buffer.remaining(), |context, length| {
                let mut part = ReadBuf::new(buffer.initialize_unfilled_to(length));
                this.inner
                    .poll_read(context, &mut part)
                    .map_ok(|()| part.filled().len())
            });
        read.map_ok(|bytes| buffer.advance(bytes))
    }
}

impl<T: AsyncWrite> AsyncWrite for ThrottledIo<T> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let this = self.project();
        this.writes
            .poll_bytes(context, bytes.len(), |context, length| {
                this.inner.poll_write(context, &bytes[..length])
            })
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.project().inner.poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.project().inner.poll_shutdown(context)
    }
}

impl<T> fmt::Debug for ThrottledIo<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ThrottledIo")
            .field(&self.reads.limiter)
            .finish()
    }
}
