//! Sends messages on a stream, in the same way for both sides.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, ready};

use bytes::Bytes;
use futures_util::stream;
use h2::SendStream;
use http_body::Body as _;
use tokio::sync::oneshot;
use tokio::task::coop;
use tonic::codec::EncodeBody;

use super::{Encoded, Held, Shared, broken, reset};
use crate::memory::Payload;
use crate::protocol::too_large;
use crate::types::{Status, Streaming};

pub(super) fn check_size(message: &Payload, shared: &Shared) -> Result<(), Status> {
    if message.len() > shared.max_message {
        return Err(too_large("message", message.len(), shared.max_message));
    }
    Ok(())
}

/// Sends `messages` as the window allows, and stops as soon as the stream is reset. The caller ends
/// the stream. Their trailers come back as an error whose code is `Ok`.
///
/// Only whole messages are handed to h2, and the first without waiting. `unwritten` is dropped
/// once h2 has written or discarded them all.
pub(super) async fn send(
    stream: &mut SendStream<Bytes>,
    mut messages: Streaming<Payload>,
    shared: &Arc<Shared>,
    unwritten: Option<oneshot::Sender<()>>,
) -> Result<(), Status> {
    let unwritten = unwritten.map(Arc::new);
    let mut end = Ok(());
    // The encoder sees every end as a plain one, and so gives up what it has gathered before it.
    let source = stream::poll_fn(|cx| {
        let next = ready!(messages.poll_with_trailers(cx));
        let next = next.map(|next| next.and_then(|m| check_size(&m, shared).map(|()| m)));
        let message = next.transpose().map_err(|status| end = Err(status));
        Poll::Ready(message.ok().flatten().map(Ok))
    });
    {
        let mut frames = pin!(EncodeBody::new_client(Encoded, source, None, None));
        let mut first = true;
        while let Some(frame) = poll_fn(|cx| match frames.as_mut().poll_frame(cx) {
            Poll::Ready(frame) => Poll::Ready(Ok(frame)),
            Poll::Pending => stream.poll_reset(cx).map(|reason| Err(reset(reason))),
        })
        .await?
        {
            let frame = frame.map_err(|error| Status::internal(error.message()))?;
            let bytes = frame.into_data().unwrap_or_default();
            let mut held = Held::new(shared);
            held.add(bytes.len())?;
            if !std::mem::take(&mut first) {
                coop::cooperative(room(stream)).await?;
            }
            let unsent = Bytes::from_owner(Unsent {
                bytes,
                _held: held,
                _unwritten: unwritten.clone(),
            });
            stream.send_data(unsent, false).map_err(broken)?;
        }
    }
    end
}

/// Waits until the peer's window and h2's buffer have room beyond what is queued.
async fn room(stream: &mut SendStream<Bytes>) -> Result<(), Status> {
    stream.reserve_capacity(1);
    poll_fn(|cx| {
        while stream.capacity() == 0 {
            if let Poll::Ready(reason) = stream.poll_reset(cx) {
                return Poll::Ready(Err(reset(reason)));
            }
            let closed = || Status::cancelled("the call's stream has closed");
            let capacity = ready!(stream.poll_capacity(cx)).ok_or_else(closed)?;
            capacity.map_err(broken)?;
        }
        Poll::Ready(Ok(()))
    })
    .await
}

/// Counts against the budget until h2 has written it.
struct Unsent {
    bytes: Bytes,
    _held: Held,
    _unwritten: Option<Arc<oneshot::Sender<()>>>,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
