//! Serves a connection over a user's stream, in one plain task.
//!
//! Nothing here depends on real time or on another thread: handlers always get tasks, and the
//! alarm is a sleep of the connection's clock. So the same inputs give the same run.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::poller::{Batch, Dispatch};
use super::{Connection, LinkOwner};
use crate::transport::Pump;
use crate::types::Status;

/// The rounds of work after which the task lets others run.
const ROUNDS: usize = 16;

/// How long a closed connection's last bytes may take to leave.
const LINGER: Duration = Duration::from_secs(1);

/// Serves the connection until it closes, and returns why it did.
pub(super) async fn drive(
    connection: &Arc<Connection>,
    mut pump: Box<Pump>,
    mut dispatch: impl Dispatch,
) -> Status {
    let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    {
        let state = &mut *connection.lock();
        state.protocol.replace_waker(waker.clone());
        state.timers.ring_in_task(waker.clone());
        state.waker = Some(waker);
    }
    let clock = connection.peer.clock;
    let (mut alarm, mut set_for) = (pin!(clock.sleep(Duration::ZERO)), None);
    let reason = poll_fn(|cx| {
        for _ in 0..ROUNDS {
            let (worked, due) = match round(connection, &mut dispatch, cx) {
                Ok(next) => next,
                Err(reason) => return Poll::Ready(reason),
            };
            if pump.poll(cx) || worked {
                continue;
            }
            if set_for.replace(due) != Some(due) {
                alarm.set(clock.sleep(due - clock.now()));
            }
            std::task::ready!(alarm.as_mut().poll(cx));
            set_for = None;
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    });
    let reason = reason.await;
    clock.timeout(LINGER, pump.finish()).await;
    reason
}

/// Does what there is to do. It says whether there was anything, and when the alarm is due.
fn round(
    connection: &Connection,
    dispatch: &mut impl Dispatch,
    cx: &mut Context<'_>,
) -> Result<(bool, Instant), Status> {
    let (mut state, now) = (connection.lock(), connection.peer.clock.now());
    state.owner = LinkOwner::Woken;
    state.link.refresh();
    let mut worked = state.receive();
    if state.timers.due() <= now {
        state.tick();
    }
    if state.protocol.has_accepted() {
        dispatch.dispatch(&mut state, &mut Batch::of_tasks(now), cx);
        worked = true;
    }
    worked |= state.flush() | state.protocol.has_accepted();
    state.owner = LinkOwner::Parked;
    state
        .closed
        .clone()
        .map_or(Ok((worked, state.timers.due())), Err)
}
