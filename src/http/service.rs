//! The service that the layer wraps round another.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::decide::{NotAdmitted, Settings};
use super::head::Head;
use super::limit::NoKey;
use super::response::{self, Quota, Respond};

/// A service behind a [`RateLimitLayer`](super::RateLimitLayer).
pub struct RateLimit<S, R> {
    pub(super) inner: S,
    pub(super) shared: Arc<(Settings, R)>,
}

impl<S: Clone, R> Clone for RateLimit<S, R> {
    fn clone(&self) -> Self {
        Self {
            inner: self.inner.clone(),
            shared: self.shared.clone(),
        }
    }
}

impl<S, R> fmt::Debug for RateLimit<S, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimit").finish_non_exhaustive()
    }
}

impl<S, R, In, Out> Service<Request<In>> for RateLimit<S, R>
where
    S: Service<Request<In>, Response = Response<Out>> + Clone + Send + 'static,
    S::Future: Send,
    R: Respond<Out> + Send + Sync + 'static,
    In: Send + 'static,
    Out: Default,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    #[inline]
    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (head, (settings, respond)) = (Head::of(&request), &*self.shared);
        let mut quota = None;
        let response = match settings.decide(&head, &mut quota) {
            Ok(()) => {
                let future = self.inner.call(request);
                return ResponseFuture {
                    state: State::Admitted { future, quota },
                };
            }
            Err(NotAdmitted::NoKey(NoKey::Repeated)) => response::repeated_key(&head),
            Err(NotAdmitted::NoKey(NoKey::Missing)) => response::no_peer(&head),
            Err(NotAdmitted::Refused(refusal)) => {
                with(quota, response::refused(&head, respond, &refusal))
            }
            Err(NotAdmitted::Deferred(charges)) => {
                // A clone, made ready after the wait, so that waiting holds none of its capacity.
                let Self { mut inner, shared } = self.clone();
                let future = Box::pin(async move {
                    let ((settings, respond), mut quota) = (&*shared, None);
                    if let Err(refusal) = settings.decide_deferred(charges, &mut quota).await {
                        return Ok(with(
                            quota,
                            response::refused(&Head::of(&request), respond, &refusal),
                        ));
                    }
                    std::future::poll_fn(|context| inner.poll_ready(context)).await?;
                    Ok(with(quota, inner.call(request).await?))
                });
                return ResponseFuture {
                    state: State::Delayed { future },
                };
            }
        };
        ResponseFuture {
            state: State::Answered {
                response: Some(Ok(response)),
            },
        }
    }
}

#[inline]
fn with<B>(quota: Option<Quota>, mut response: Response<B>) -> Response<B> {
    if let Some(quota) = quota {
        quota.write(response.headers_mut());
    }
    response
}

pin_project! {
    #[project = Projection]
    #[repr(u64)]
    enum State<F: Future> {
        Admitted { #[pin] future: F, quota: Option<Quota> },
        Answered { response: Option<F::Output> },
        Delayed { future: Pin<Box<dyn Future<Output = F::Output> + Send>> },
    }
}

pin_project! {
    /// The response of a [`RateLimit`].
    pub struct ResponseFuture<F: Future> {
        #[pin]
        state: State<F>,
    }
}

impl<F: Future<Output = Result<Response<B>, E>>, B, E> Future for ResponseFuture<F> {
    type Output = F::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        match self.project().state.project() {
            Projection::Admitted { future, quota } => {
                let mut outcome = future.poll(context);
                if let (Poll::Ready(Ok(response)), Some(quota)) = (&mut outcome, quota) {
                    quota.write(response.headers_mut());
                }
                outcome
            }
            Projection::Answered { response } => {
                Poll::Ready(response.take().expect("polled after it was ready"))
            }
            Projection::Delayed { future } => future.as_mut().poll(context),
        }
    }
}

impl<F: Future> fmt::Debug for ResponseFuture<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
