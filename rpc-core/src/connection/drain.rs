//! Runs the one-way calls that a server's connection still had when it closed.

use std::future::poll_fn;
use std::task::Poll;

use super::Connection;
use super::poller::{Batch, Dispatch};

/// Returns once their handlers have ended.
pub(crate) async fn drain(connection: &Connection, mut dispatch: Box<dyn Dispatch>) {
    let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    let _last = connection.lock().protocol.replace_waker(waker);
    poll_fn(|cx| {
        let mut state = connection.lock();
        if state.protocol.has_accepted() {
            let mut batch = Batch::of_tasks(connection.peer.clock.now());
            dispatch.dispatch(&mut state, &mut batch, cx);
            state.protocol.woken.push(cx.waker().clone());
        }
        match state.protocol.calls() {
            0 => Poll::Ready(()),
            _ => Poll::Pending,
        }
    })
    .await;
}
