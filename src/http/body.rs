//! Holding a request's places among the calls in flight until its response's body ends.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http::Response;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::gate::HeldPlace;

/// What a layer does to response bodies: [`KeepsBody`] or [`WrapsBody`]. It follows from the
/// layer's limits, so you need to name it only to write the layer's type.
pub trait BodyMode: Wrap {}

/// Marks a layer that passes response bodies on as they are.
#[derive(Clone, Copy, Debug)]
pub struct KeepsBody;

/// Marks a layer that limits calls in flight, whose response bodies are [`InFlightBody`].
#[derive(Clone, Copy, Debug)]
pub struct WrapsBody;

impl BodyMode for KeepsBody {}
impl BodyMode for WrapsBody {}

type Outcome<B, E> = Poll<Result<Response<B>, E>>;

/// It is not exported, so no other crate can add a mode.
pub trait Wrap {
    type Body<B>;
    /// The mode of a layer in mode `M`, once it has a limit in this one too.
    type AddedTo<M: BodyMode>: BodyMode;

    /// It takes the whole outcome, so that keeping the body costs no copy of the response.
    fn wrap<B, E>(
        outcome: Outcome<B, E>,
        places: impl FnOnce() -> Vec<HeldPlace>,
    ) -> Outcome<Self::Body<B>, E>;
}

impl Wrap for KeepsBody {
    type Body<B> = B;
    type AddedTo<M: BodyMode> = M;

    #[inline(always)]
    fn wrap<B, E>(outcome: Outcome<B, E>, _: impl FnOnce() -> Vec<HeldPlace>) -> Outcome<B, E> {
        outcome
    }
}

impl Wrap for WrapsBody {
    type Body<B> = InFlightBody<B>;
    type AddedTo<M: BodyMode> = Self;

    fn wrap<B, E>(
        outcome: Outcome<B, E>,
        places: impl FnOnce() -> Vec<HeldPlace>,
    ) -> Outcome<InFlightBody<B>, E> {
        outcome.map(|outcome| {
            let places = places();
            Ok(outcome?.map(|body| InFlightBody { body, places }))
        })
    }
}

pin_project! {
    /// A response's body, which frees its request's places when it ends, fails or is dropped.
    #[derive(Default)]
    pub struct InFlightBody<B> {
        #[pin]
        body: B,
        places: Vec<HeldPlace>,
    }
}

impl<B: Body> Body for InFlightBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let mut this = self.project();
        let frame = ready!(this.body.as_mut().poll_frame(context));
        // The places are free before the client has the last bytes, and so before its next request.
        if !matches!(&frame, Some(Ok(frame)) if frame.is_data()) || this.body.is_end_stream() {
            this.places.clear();
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl<B: fmt::Debug> fmt::Debug for InFlightBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("InFlightBody").field(&self.body).finish()
    }
}
