//! The service that the layer wraps round another.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::admit::{Admission, Held, NotAdmitted, Settings};
use super::body::{BodyMode, KeepsBody};
use super::head::{Head, ResponseHead};
use super::key::NoKey;
use super::response::{self, Refusal, Respond};
use super::settlement::Settlement;

/// A service behind a [`RateLimitLayer`](super::RateLimitLayer).
pub struct RateLimit<S, R, M = KeepsBody> {
    pub(super) inner: S,
    pub(super) shared: Arc<(Settings, R)>,
    pub(super) mode: PhantomData<fn(M)>,
}

impl<S: Clone, R, M> Clone for RateLimit<S, R, M> {
    fn clone(&self) -> Self {
        Self {
            inner: self.inner.clone(),
            shared: self.shared.clone(),
            mode: PhantomData,
        }
    }
}

impl<S, R, M> fmt::Debug for RateLimit<S, R, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimit").finish_non_exhaustive()
    }
}

impl<S, R, M, In, Out> Service<Request<In>> for RateLimit<S, R, M>
where
    S: Service<Request<In>, Response = Response<Out>> + Clone + Send + 'static,
    S::Future: Send,
    R: Respond<Out> + Send + Sync + 'static,
    M: BodyMode,
    In: Send + 'static,
    Out: Default,
{
    type Response = Response<M::Body<Out>>;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future, M>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    #[inline]
    fn call(&mut self, mut request: Request<In>) -> Self::Future {
        let (settings, mut admission) = (&self.shared.0, Admission::default());
        let mode = PhantomData;
        if let Err(why) = settings.decide(&Head::of(&request), &mut admission) {
            let state = self.turn_away(request, why);
            return ResponseFuture {
                state,
                admission,
                mode,
            };
        }
        offer_settlement(settings, &admission, &mut request);
        let state = State::Admitted {
            future: self.inner.call(request),
        };
        ResponseFuture {
            state,
            admission,
            mode,
        }
    }
}

impl<S: Clone + Send + 'static, R: Send + Sync + 'static, M> RateLimit<S, R, M> {
    #[inline(never)]
    fn turn_away<In, Out>(&mut self, mut request: Request<In>, why: NotAdmitted) -> State<S::Future>
    where
        S: Service<Request<In>, Response = Response<Out>, Future: Send>,
        R: Respond<Out>,
        In: Send + 'static,
        Out: Default,
    {
        // `poll_ready` may have reserved capacity for this request, which other requests need while
        // it is refused or waits. Dropping the service that holds it is the only way to release it.
        self.inner = self.inner.clone();
        let head = Head::of(&request);
        let response = match why {
            NotAdmitted::NoKey(NoKey::Repeated) => response::repeated_key(&head),
            NotAdmitted::NoKey(NoKey::Missing) => response::no_peer(&head),
            NotAdmitted::Refused(refusal) => response::refused(&head, &self.shared.1, &refusal),
            NotAdmitted::Deferred(charges) => {
                let (mut inner, shared) = (self.inner.clone(), self.shared.clone());
                let future = Box::pin(async move {
                    let ((settings, respond), mut admission) = (&*shared, Admission::default());
                    if let Err(refusal) = settings.decide_deferred(&charges, &mut admission).await {
                        let response = response::refused(&Head::of(&request), respond, &refusal);
                        return (Ok(response), admission, true);
                    }
                    offer_settlement(settings, &admission, &mut request);
                    if let Err(error) =
                        std::future::poll_fn(|context| inner.poll_ready(context)).await
                    {
                        return (Err(error), admission, false);
                    }
                    (inner.call(request).await, admission, false)
                });
                return State::Deferred { future };
            }
        };
        State::Answered {
            response: Some(Ok(response)),
        }
    }
}

#[inline]
fn offer_settlement<B>(settings: &Settings, admission: &Admission, request: &mut Request<B>) {
    if settings.has_settlement {
        let charges = admission
            .held
            .as_ref()
            .map_or(&[][..], |held| &held.charges);
        Settlement::attach(request.extensions_mut(), charges);
    }
}

/// Refunds the charges that do not count this response, and tells the client where it stands.
fn conclude<B>(admission: &mut Admission, response: &mut Response<B>, is_own_refusal: bool) {
    if let Some(Held {
        charges, quotas, ..
    }) = admission.held.as_deref_mut()
    {
        let head = ResponseHead::of(response);
        for (limit, permits) in charges
            .iter()
            .filter_map(|open| open.refund_unless_counted(&head))
        {
            for (quota, _) in &mut *quotas {
                quota.add_refund(limit, permits);
            }
            let tightest = quotas.iter().min_by_key(|(quota, cost)| quota.room(*cost));
            admission.quota = tightest.map(|(quota, _)| *quota);
        }
    }
    // An inner layer that has refused is the tightest limit, whatever this one has left.
    if let Some(quota) = &admission.quota
        && (is_own_refusal || response.extensions().get::<Refusal>().is_none())
    {
        quota.write(response.headers_mut());
    }
}

pin_project! {
    #[project = Projection]
    #[repr(u64)]
    enum State<F: Future> {
        Admitted { #[pin] future: F },
        Answered { response: Option<F::Output> },
        // With whether the response is this layer's refusal.
        Deferred { future: Pin<Box<dyn Future<Output = (F::Output, Admission, bool)> + Send>> },
    }
}

pin_project! {
    /// The response of a [`RateLimit`].
    pub struct ResponseFuture<F: Future, M = KeepsBody> {
        #[pin]
        state: State<F>,
        admission: Admission,
        mode: PhantomData<fn(M)>,
    }
}

impl<F: Future<Output = Result<Response<B>, E>>, M: BodyMode, B, E> Future
    for ResponseFuture<F, M>
{
    type Output = Result<Response<M::Body<B>>, E>;

    #[inline]
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let (admission, mut is_own_refusal) = (this.admission, false);
        let mut outcome = match this.state.project() {
            Projection::Admitted { future } => future.poll(context),
            Projection::Answered { response } => {
                is_own_refusal = true;
                Poll::Ready(response.take().expect("polled after it was ready"))
            }
            Projection::Deferred { future } => future.as_mut().poll(context).map(|deferred| {
                (*admission, is_own_refusal) = (deferred.1, deferred.2);
                deferred.0
            }),
        };
        if (admission.quota.is_some() || admission.held.is_some())
            && let Poll::Ready(Ok(response)) = &mut outcome
        {
            conclude(admission, response, is_own_refusal);
        }
        M::wrap(outcome, || {
            admission
                .held
                .take()
                .map(|held| held.places)
                .unwrap_or_default()
        })
    }
}

impl<F: Future, M> fmt::Debug for ResponseFuture<F, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
