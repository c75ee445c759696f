//! A reader or writer that pays for each byte.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use pin_project_lite::pin_project;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::limits::Throttle;
use super::pacer::Pacer;
use crate::decision::Denied;

pin_project! {
    /// A reader or writer that pays a permit for each byte that it moves. A large buffer is moved
    /// in parts, and transfers that share a limit get even shares of it.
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
        // Bytes that have been read from `inner` and are waiting for their permits.
        unpaid: Vec<u8>,
        // The length of the last write to `inner` if that was `Pending`, and otherwise zero.
        pending_write: usize,
    }
}

impl<T> ThrottledIo<T> {
    /// Both directions pay the same `limits`: a limiter, an `Arc` of one that others share, or a
    /// [`Throttle`].
    pub fn new(inner: T, limits: impl Into<Throttle>) -> Self {
        let limits = limits.into();
        Self::with_limits(inner, limits.clone(), limits)
    }

    /// Each direction pays its own limits.
    ///
    /// ```
    /// use tickgate::{Limiter, Throttle, ThrottledIo};
    ///
    /// let (socket, _peer) = tokio::io::duplex(1024);
    /// let writes = Limiter::new("1000000/s".parse()?);
    /// let socket = ThrottledIo::with_limits(socket, Throttle::unlimited(), writes);
    /// # Ok::<(), tickgate::Error>(())
    /// ```
    pub fn with_limits(inner: T, reads: impl Into<Throttle>, writes: impl Into<Throttle>) -> Self {
        Self {
            inner,
            reads: Pacer::new(reads.into(), u64::MAX),
            writes: Pacer::new(writes.into(), u64::MAX),
            unpaid: Vec::new(),
            pending_write: 0,
        }
    }

    /// The reader or writer itself. Writes are never buffered.
    ///
    /// To go on reading from it, use [`into_parts`](Self::into_parts): this drops any bytes that
    /// were waiting for permits.
    pub fn into_inner(self) -> T {
        self.inner
    }

    /// The reader or writer itself, and the bytes that were read from it and not yet handed over.
    /// There are such bytes only if a read was waiting for permits when it was cancelled, or when
    /// its policy was lowered.
    pub fn into_parts(self) -> (T, Vec<u8>) {
        (self.inner, self.unpaid)
    }
}

fn wrong_policy(denied: Denied) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, denied)
}

/// A read comes before its permits. That is the only way to learn that the input is empty or has
/// ended without waiting for them, and it makes the charge exact.
impl<T: AsyncRead> AsyncRead for ThrottledIo<T> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.project();
        if this.unpaid.is_empty() {
            let length = this.reads.portion(buffer.remaining());
            let mut part = ReadBuf::new(buffer.initialize_unfilled_to(length));
            ready!(this.inner.poll_read(context, &mut part))?;
            let length = part.filled().len();
            if length == 0 {
                return Poll::Ready(Ok(()));
            }
            let paid = this.reads.poll_spend(context, length, |_| ((), length));
            match paid {
                Poll::Ready(Ok(())) => buffer.advance(length),
                _ => this.unpaid.extend_from_slice(part.filled()),
            }
            return paid.map_err(wrong_policy);
        }
        let length = match this.unpaid.len().min(buffer.remaining()) {
            0 => return Poll::Ready(Ok(())),
            length if this.reads.can_grant(length) => length,
            length => this.reads.portion(length),
        };
        let hand_over = |_: &mut Context<'_>| {
            buffer.put_slice(this.unpaid.drain(..length).as_slice());
            ((), length)
        };
        this.reads
            .poll_spend(context, length, hand_over)
            .map_err(wrong_policy)
    }
}

/// A write comes after its permits, since it cannot be undone if another thread takes them first.
impl<T: AsyncWrite> AsyncWrite for ThrottledIo<T> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let this = self.project();
        if bytes.is_empty() {
            return this.inner.poll_write(context, bytes);
        }
        // OpenSSL has already encrypted a write that was `Pending`, and fails if it gets shorter.
        let length = this
            .writes
            .portion(bytes.len())
            .max(bytes.len().min(*this.pending_write));
        let write = |context: &mut Context<'_>| {
            let outcome = this.inner.poll_write(context, &bytes[..length]);
            *this.pending_write = if outcome.is_pending() { length } else { 0 };
            match outcome {
                Poll::Ready(Ok(moved)) => (outcome, moved),
                _ => (outcome, 0),
            }
        };
        ready!(this.writes.poll_spend(context, length, write)).map_err(wrong_policy)?
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.project().inner.poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.project();
        this.writes.leave();
        this.inner.poll_shutdown(context)
    }
}

impl<T> fmt::Debug for ThrottledIo<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ThrottledIo")
            .field("reads", &self.reads.throttle)
            .field("writes", &self.writes.throttle)
            .finish_non_exhaustive()
    }
}
