//! Tells a layer how a call ended, which for a stream is long after its response.

use std::task::{Poll, ready};
use std::time::Instant;

use futures_util::future::BoxFuture;
use futures_util::stream;
use tower::{BoxError, Service};

use super::status_of;
use crate::memory::Body;
use crate::sys::timer::Clock;
use crate::types::{Request, Response, Status, Streaming, deadline_passed};

/// Calls `service`, which must be ready, and gives `report` the call's final status exactly once.
///
/// That is `Ok` after the only reply or at the end of a stream, with any trailers; or the call's
/// error; or, if the call or its stream is dropped first, `Cancelled`, or `DeadlineExceeded` once
/// the deadline has passed. What `report` owns, such as a permit, lives until then.
pub fn on_end<S>(
    service: &mut S,
    request: Request<Body>,
    report: impl FnOnce(&Status) + Send + 'static,
) -> BoxFuture<'static, Result<Response<Body>, Status>>
where
    S: Service<Request<Body>, Response = Response<Body>>,
    S::Error: Into<BoxError>,
    S::Future: Send + 'static,
{
    let mut end = End {
        report: Some(report),
        deadline: (request.context.deadline()).map(|time| (time, request.context.clock)),
    };
    let call = service.call(request);
    Box::pin(async move {
        let outcome = call.await.map_err(|error| status_of(error.into()));
        let response = outcome.inspect_err(|status| end.report(status))?;
        Ok(response.map(|body| match body {
            Body::Many(replies) => Body::Many(until_end(replies, end)),
            one => {
                end.report(&Status::ok(""));
                one
            }
        }))
    })
}

/// Gives `report` the final status of `replies` exactly once.
pub(crate) fn watched<T: 'static>(
    replies: Streaming<T>,
    report: impl FnOnce(&Status) + Send + 'static,
) -> Streaming<T> {
    let end = End {
        report: Some(report),
        deadline: None,
    };
    until_end(replies, end)
}

fn until_end<T: 'static>(
    mut replies: Streaming<T>,
    mut end: End<impl FnOnce(&Status) + Send + 'static>,
) -> Streaming<T> {
    Streaming::new(stream::poll_fn(move |cx| {
        let item = ready!(replies.poll_with_trailers(cx));
        match &item {
            Some(Ok(_)) => {}
            Some(Err(status)) => end.report(status),
            None => end.report(&Status::ok("")),
        }
        Poll::Ready(item)
    }))
}

struct End<F: FnOnce(&Status)> {
    report: Option<F>,
    deadline: Option<(Instant, Clock)>,
}

impl<F: FnOnce(&Status)> End<F> {
    fn report(&mut self, status: &Status) {
        if let Some(report) = self.report.take() {
            report(status);
        }
    }
}

impl<F: FnOnce(&Status)> Drop for End<F> {
    fn drop(&mut self) {
        if let Some(report) = self.report.take() {
            report(&abandoned(self.deadline));
        }
    }
}

/// The status of a call that is being dropped before its end.
pub(crate) fn abandoned(deadline: Option<(Instant, Clock)>) -> Status {
    if std::thread::panicking() {
        Status::internal("the call's code panicked")
    } else if deadline.is_some_and(|(end, clock)| end <= clock.now()) {
        deadline_passed()
    } else {
        Status::cancelled("the call was dropped before its end")
    }
}
