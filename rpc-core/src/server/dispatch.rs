//! Starts the handlers of one connection: quick ones in place, and the others as tasks.
//!
//! Calls are taken from the connection one at a time, and each reply goes to it at once. So a
//! handler that blocks holds nothing that the next poller would need.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::admission::Admission;
use super::in_flight::{InFlight, Permit};
use super::routes::{Handler, Route, Started, poll_handler};
use super::running::{Running, answer};
use super::serve::Shared;
use crate::connection::{Batch, Connection, Dispatch, Dispatched, Incoming, Locked};
use crate::memory::Body;
use crate::protocol::{Accepted, Binding, Key, Reply, Served};
use crate::service::telemetry::{self, Observation};
use crate::sys::clock::Moment;
use crate::sys::lock;
use crate::types::nesting::InHandler;
use crate::types::{self, Expiry, Origin, Request, Response, Status, deadline_passed};

/// The calls that are started for one reading of the clock.
const BATCH: usize = 16;

/// A batch that takes longer than this sends its methods back to being spawned.
const SLOW: Duration = Duration::from_micros(500);

/// The calls of a method that get a task at once, after one that was held in vain.
const UNHELD: u8 = 16;

/// About the nanoseconds that a task costs by itself.
const TASK: u64 = 1000;

/// While no caller gives up, a poller hands tasks this many times more work at once, so that more
/// replies share a packet.
const AT_EASE: u64 = 32;

/// How long one-way calls wait before another look whether the server is below its `max_calls`.
const RETRY: Duration = Duration::from_millis(2);

type Found = Result<Arc<Route>, Status>;

struct Bound {
    route: Arc<Route>,
    handler: Box<dyn Handler>,
    /// The last round in which it ran in place.
    polled: u64,
    unheld: u8,
}

/// A call whose handler has been started, and has not given its only reply.
struct Unfinished {
    key: Key,
    depth: u8,
    method: usize,
    is_one_way: bool,
    deadline: Option<Instant>,
    started: Started,
    observation: Observation,
}

/// What has become of a call.
enum Outcome {
    Answer(Result<Reply, Status>),
    Unfinished(Dispatched),
}

/// What all of a connection's dispatchers share.
struct Common {
    /// By the numbers that the client gave them.
    routes: Mutex<Vec<Found>>,
    admission: Admission,
    /// A task will queue the deferred calls again. It changes under the connection's lock.
    will_retry: AtomicBool,
}

pub(super) struct Dispatcher {
    server: Arc<Shared>,
    connection: Arc<Connection>,
    common: Arc<Common>,
    /// The routes that this one has come to.
    methods: Vec<Result<Bound, Status>>,
    /// A handler that waits, perhaps only for another task's turn. It is polled once more before it
    /// gets a task of its own.
    held: Option<Unfinished>,
    is_overloaded: bool,
    /// Counts the batches.
    round: u64,
    copies: (Arc<InFlight>, Permit),
}

impl Dispatcher {
    /// `copies` counts this and its copies.
    pub(super) fn new(
        server: Arc<Shared>,
        connection: Arc<Connection>,
        copies: Arc<InFlight>,
    ) -> Self {
        let config = &server.config;
        (connection.lock().protocol).set_known_methods(config.routes.routes().count());
        let common = Arc::new(Common {
            routes: Mutex::default(),
            admission: Admission::new(&config.counts, config.max_calls),
            will_retry: false.into(),
        });
        Self::sharing(server, connection, common, copies)
    }

    fn sharing(
        server: Arc<Shared>,
        connection: Arc<Connection>,
        common: Arc<Common>,
        copies: Arc<InFlight>,
    ) -> Self {
        Self {
            server,
            connection,
            common,
            methods: Vec::new(),
            held: None,
            is_overloaded: false,
            round: 0,
            copies: (copies.clone(), copies.enter()),
        }
    }

    #[cold]
    fn bind(&self, new: &Binding) -> Option<Served> {
        let routes = &self.server.config.routes;
        let found = routes.find((&new.service, &new.name), Some(new.shape()), &new.codec);
        // Such a call cannot be cancelled and outlives its connection, which is the server's choice.
        let found = found.and_then(|route| match new.one_way && !route.method.one_way {
            true => Err(Status::unimplemented(format!(
                "{} is one-way on the client, but not on the server; upgrade servers first",
                route.method
            ))),
            false => Ok(route),
        });
        let served = found.as_ref().ok().map(|route| Served {
            replies: route.reply_size.clone(),
            is_ordered: route.method.ordered,
        });
        lock(&self.common.routes).push(found);
        served
    }

    #[cold]
    fn catch_up(&mut self) {
        let routes = lock(&self.common.routes);
        let new = routes[self.methods.len()..].iter().cloned();
        self.methods.extend(new.map(|route| {
            route.map(|route| Bound {
                handler: route.handler(),
                route,
                polled: 0,
                unheld: 0,
            })
        }));
    }

    #[inline(never)]
    fn observe(&self, call: &Accepted, observation: &mut Observation) {
        let bound = self.methods[call.method].as_ref().ok();
        let method = bound.map(|bound| bound.route.method);
        observation.begin_server(method, &call.metadata, self.connection.peer());
    }

    /// Starts one handler. `place` says how many of the batch came before, if others wait behind.
    #[inline]
    fn start(
        &mut self,
        call: Accepted,
        batch: &mut Batch,
        place: Option<usize>,
        cx: &mut Context<'_>,
    ) -> Outcome {
        if call.method >= self.methods.len() {
            self.catch_up();
        }
        let mut observation = Observation::default();
        if telemetry::observes(|key| call.metadata.contains_key(key)) {
            self.observe(&call, &mut observation);
        }
        let (key, method, deadline, depth) = (call.key, call.method, call.deadline, call.depth);
        let is_one_way = call.is_one_way;
        let entered = (observation.enter(), InHandler::enter(depth));
        let (started, in_place) = match self.poll_first(call, batch, place, cx) {
            Ok((started, in_place)) => (self.only_reply(method, started), in_place),
            Err(status) => (Ok(Err(status.never_ran())), false),
        };
        drop(entered);
        match started {
            Ok(answer) => self.conclude((method, is_one_way), &mut observation, answer),
            Err(started) => {
                let call = Unfinished {
                    key,
                    depth,
                    method,
                    is_one_way,
                    deadline,
                    started,
                    observation,
                };
                let may_hold = in_place && batch.is_quiet && place.is_none();
                Outcome::Unfinished(self.put_off(call, in_place, may_hold, batch))
            }
        }
    }

    /// Makes the handler's future, and says whether it has been polled in place.
    #[inline(always)]
    fn poll_first(
        &mut self,
        call: Accepted,
        batch: &Batch,
        place: Option<usize>,
        cx: &mut Context<'_>,
    ) -> Result<(Started, bool), Status> {
        let Accepted { key, deadline, .. } = call;
        let bound = self.methods[call.method].as_mut();
        let bound = bound.map_err(|status| status.clone())?;
        if call.is_late {
            return Err(deadline_passed());
        }
        if !call.is_one_way && !self.server.has_room() {
            return Err(self.server.busy());
        }
        let message = match call.message {
            Some(message) => Body::One(message),
            None => Body::Many(Incoming::new(self.connection.clone(), key).into_stream()),
        };
        let route = &bound.route;
        let context = types::Context {
            metadata: call.metadata,
            extensions: http::Extensions::new(),
            expiry: deadline.map_or(Expiry::Never, Expiry::At),
            clock: self.connection.peer().clock,
            method: Some(route.method),
            origin: Some(self.connection.clone()),
        };
        let place = place.filter(|_| batch.has_workers);
        let in_place = batch.may_run_in_place
            && route.runs_in_place()
            && !(place.is_some() && route.is_weighty());
        if in_place {
            bound.polled = self.round;
        }
        let timed = (in_place && place == Some(0)).then(Moment::now);
        let request = Request { context, message };
        let started = bound.handler.start(request, in_place.then_some(cx));
        if let Some(began) = timed {
            route.weigh(Moment::now().since(began));
        }
        Ok((started, in_place))
    }

    /// Holds a call, or gives it a task.
    #[inline(never)]
    fn put_off(
        &mut self,
        call: Unfinished,
        polled: bool,
        may_hold: bool,
        batch: &mut Batch,
    ) -> Dispatched {
        let bound = self.methods[call.method].as_mut();
        let bound = bound.expect("its handler has been started");
        if may_hold && matches!(call.started, Started::Pending(_)) {
            let Some(left) = bound.unheld.checked_sub(1) else {
                self.held = Some(call);
                return Dispatched::Holding;
            };
            bound.unheld = left;
        }
        let cost = (TASK + bound.route.cost()) / if self.is_overloaded { 1 } else { AT_EASE };
        batch.room = batch.room.saturating_sub(cost);
        let permit = self.server.config.counts.running.enter();
        let running = Running::new(
            permit,
            self.connection.clone(),
            (call.key, call.depth),
            call.observation,
            call.is_one_way.then(|| self.server.clone()),
        );
        tokio::spawn(running.run(bound.route.clone(), call.started, polled, call.deadline));
        Dispatched::Spawned
    }

    /// Polls the handler that was held.
    #[inline(never)]
    fn resume(&mut self, mut call: Unfinished, batch: &mut Batch, cx: &mut Context<'_>) -> Outcome {
        let bound = self.methods[call.method].as_mut();
        let bound = bound.expect("its handler has been started");
        bound.polled = self.round;
        let entered = (call.observation.enter(), InHandler::enter(call.depth));
        if let Started::Pending(handler) = &mut call.started {
            match poll_handler(handler, call.deadline, cx) {
                Poll::Ready(outcome) => call.started = Started::Finished(outcome),
                Poll::Pending => bound.unheld = UNHELD,
            }
        }
        drop(entered);
        match self.only_reply(call.method, call.started) {
            Ok(answer) => self.conclude(
                (call.method, call.is_one_way),
                &mut call.observation,
                answer,
            ),
            Err(started) => {
                call.started = started;
                Outcome::Unfinished(self.put_off(call, true, false, batch))
            }
        }
    }

    #[inline(always)]
    fn conclude(
        &self,
        (method, is_one_way): (usize, bool),
        observation: &mut Observation,
        answer: Result<Reply, Status>,
    ) -> Outcome {
        observation.end(answer.as_ref().err());
        if let (Err(status), true) = (&answer, is_one_way) {
            let bound = self.methods[method].as_ref().ok();
            (self.server).report_unheard(bound.map(|bound| bound.route.method), status);
        }
        Outcome::Answer(answer)
    }

    /// Has the deferred calls tried again soon. Nothing tells when another connection makes room.
    #[cold]
    fn retry_later(&self) {
        if !self.common.will_retry.swap(true, Ordering::Relaxed) {
            let (common, connection) = (self.common.clone(), self.connection.clone());
            tokio::spawn(async move {
                connection.peer().clock.sleep(RETRY).await;
                let mut state = connection.lock();
                common.will_retry.store(false, Ordering::Relaxed);
                state.protocol.retry_deferred();
            });
        }
    }

    /// The answer of a handler that has finished with one reply or an error.
    #[inline(always)]
    fn only_reply(
        &self,
        method: usize,
        started: Started,
    ) -> Result<Result<Reply, Status>, Started> {
        match started {
            // Its extensions may run the user's code when dropped, which is not under the lock here.
            Started::Finished(Ok(Response {
                metadata,
                message: Body::One(message),
                ..
            })) => Ok(Ok((metadata, message))),
            Started::Finished(Err(status)) => Ok(Err(match &self.methods[method] {
                Ok(bound) => bound.route.has_run(status),
                Err(_) => status,
            })),
            unfinished => Err(unfinished),
        }
    }
}

/// Sends a call's answer, or has its deadline watched.
#[inline(always)]
fn settle(state: &mut Locked<'_>, key: Key, outcome: Outcome, dispatched: &mut Dispatched) {
    match outcome {
        Outcome::Answer(outcome) => answer(state, key, outcome),
        Outcome::Unfinished(how) => {
            state.watch_deadline(key);
            *dispatched = how;
        }
    }
}

impl Dispatch for Dispatcher {
    fn copy(&self) -> Box<dyn Dispatch> {
        let (server, connection) = (self.server.clone(), self.connection.clone());
        let (common, copies) = (self.common.clone(), self.copies.0.clone());
        Box::new(Self::sharing(server, connection, common, copies))
    }

    fn dispatch(
        &mut self,
        state: &mut Locked<'_>,
        batch: &mut Batch,
        cx: &mut Context<'_>,
    ) -> Dispatched {
        self.round += 1;
        self.is_overloaded = state.protocol.is_overloaded();
        let mut dispatched = Dispatched::InPlace;
        if self.held.is_some()
            && let Some(call) = self.held.take()
        {
            let key = call.key;
            let outcome = state.unlocked(|| self.resume(call, batch, cx));
            settle(state, key, outcome, &mut dispatched);
            return dispatched;
        }
        self.common.admission.shed(&mut state.protocol);
        for place in 0..BATCH {
            state.protocol.resolve(|binding| self.bind(binding));
            let has_room = self.server.has_room();
            let Some(call) = state
                .protocol
                .next_accepted(has_room, || batch.now.instant())
            else {
                break;
            };
            let (key, place) = (call.key, state.protocol.has_accepted().then_some(place));
            let outcome = state.unlocked(|| self.start(call, batch, place, cx));
            settle(state, key, outcome, &mut dispatched);
            if place.is_none() || batch.room == 0 {
                break;
            }
            batch.is_quiet = false;
        }
        if state.protocol.has_deferred() {
            self.retry_later();
        }
        self.common.admission.count(state.protocol.accepted());
        dispatched
    }

    #[inline]
    fn took(&mut self, elapsed: Duration) {
        if elapsed > SLOW {
            let polled = (self.methods.iter().flatten()).filter(|bound| bound.polled == self.round);
            polled.for_each(|bound| bound.route.demote());
        }
    }
}
