//! Starts the handlers of one connection: quick ones in place, and the others as tasks.
//!
//! Calls are taken from the connection one at a time, and each reply goes to it at once. So a
//! handler that blocks holds nothing that the next poller would need.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use super::admission::Admission;
use super::handler::{Boxed, Factory, Replies, guarded, poll_replies};
use super::in_flight::{InFlight, Permit};
use super::routes::Route;
use super::running::{Rest, Running, answer};
use super::serve::Shared;
use crate::connection::{Batch, Connection, Dispatch, Dispatched, Incoming, Locked};
use crate::memory::Body;
use crate::protocol::{Accepted, Arrived, Binding, Key, Reply, Served};
use crate::service::telemetry::{self, Observation};
use crate::sys::clock::Moment;
use crate::sys::lock;
use crate::types::nesting::InHandler;
use crate::types::{self, Expiry, MetadataMap, Origin, Request, Status, deadline_passed};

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
    factory: Factory,
    /// It stays for the next call if its own ends well without a task.
    handler: Option<Boxed>,
    /// The last round in which it ran in place.
    polled: u64,
    unheld: u8,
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
    /// A handler that waits, perhaps only for another task's turn. It stays in its place, and is
    /// polled once more before it gets a task of its own.
    held: Option<(Accepted, Observation)>,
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
                factory: route.factory(),
                handler: None,
                route,
                polled: 0,
                unheld: 0,
            })
        }));
    }

    #[inline(never)]
    fn observe(&self, method: usize, metadata: &MetadataMap, observation: &mut Observation) {
        let bound = self.methods[method].as_ref().ok();
        let method = bound.map(|bound| bound.route.method);
        observation.begin_server(method, metadata, self.connection.peer());
    }

    fn bound(&mut self, method: usize) -> &mut Bound {
        let bound = self.methods[method].as_mut();
        bound.expect("its handler has been started")
    }

    /// Starts one handler. `place` says how many of the batch came before, if others wait behind.
    #[inline(always)]
    fn start(
        &mut self,
        call: &Accepted,
        (metadata, message): Arrived,
        batch: &mut Batch,
        place: Option<usize>,
        cx: &mut Context<'_>,
    ) -> Outcome {
        if call.method >= self.methods.len() {
            self.catch_up();
        }
        let mut observation = Observation::default();
        if telemetry::observes(|key| metadata.contains_key(key)) {
            self.observe(call.method, &metadata, &mut observation);
        }
        let bound = match &mut self.methods[call.method] {
            Err(status) => Err(status.clone()),
            Ok(_) if call.is_late => Err(deadline_passed()),
            Ok(_) if !call.is_one_way && !self.server.has_room() => Err(self.server.busy()),
            Ok(bound) => Ok(bound),
        };
        let bound = match bound {
            Ok(bound) => bound,
            Err(refusal) => return self.fail(call, observation, refusal.never_ran()),
        };
        let message = match message {
            Some(message) => Body::One(message),
            None => Body::Many(Incoming::new(self.connection.clone(), call.key).into_stream()),
        };
        let (route, shared) = (&bound.route, place.filter(|_| batch.has_workers));
        let in_place = batch.may_run_in_place
            && route.runs_in_place()
            && !(shared.is_some() && route.is_weighty());
        if in_place {
            bound.polled = self.round;
        }
        let timed = (in_place && shared == Some(0)).then(Moment::now);
        let handler = bound.handler.get_or_insert_with(|| (bound.factory)());
        let entered = (observation.enter(), InHandler::enter(call.depth));
        let poll = guarded(call.deadline, || {
            let context = types::Context {
                origin: Some(self.connection.clone()),
                metadata,
                extensions: http::Extensions::new(),
                expiry: call.deadline.map_or(Expiry::Never, Expiry::At),
                clock: self.connection.peer().clock,
                method: Some(route.method),
            };
            handler.as_mut().start(Request { context, message });
            match in_place {
                true => poll_replies(handler, cx),
                false => Poll::Pending,
            }
        });
        drop(entered);
        if let Some(began) = timed {
            route.weigh(Moment::now().since(began));
        }
        let may_hold = batch.is_quiet && place.is_none();
        self.follow(call, observation, poll, (in_place, may_hold), batch)
    }

    /// Holds a call whose handler has not finished, or gives it a task.
    #[inline(never)]
    fn put_off(
        &mut self,
        call: &Accepted,
        observation: Observation,
        polled: bool,
        may_hold: bool,
        batch: &mut Batch,
    ) -> Dispatched {
        let bound = self.bound(call.method);
        if polled && may_hold {
            let Some(left) = bound.unheld.checked_sub(1) else {
                self.held = Some((*call, observation));
                return Dispatched::Holding;
            };
            bound.unheld = left;
        }
        let handler = Rest::Handler(bound.handler.take().expect("it has been started"));
        self.spawn(call, observation, handler, polled, batch)
    }

    #[inline(never)]
    fn spawn(
        &mut self,
        call: &Accepted,
        observation: Observation,
        rest: Rest,
        polled: bool,
        batch: &mut Batch,
    ) -> Dispatched {
        let route = self.bound(call.method).route.clone();
        let cost = (TASK + route.cost()) / if self.is_overloaded { 1 } else { AT_EASE };
        batch.room = batch.room.saturating_sub(cost);
        let permit = self.server.config.counts.running.enter();
        let log = call.is_one_way.then(|| self.server.clone());
        let running = Running::new(permit, self.connection.clone(), *call, observation, log);
        tokio::spawn(running.run(route, rest, polled));
        Dispatched::Spawned
    }

    /// Polls the handler that was held.
    #[inline(never)]
    fn resume(
        &mut self,
        (call, observation): (Accepted, Observation),
        batch: &mut Batch,
        cx: &mut Context<'_>,
    ) -> Outcome {
        let round = self.round;
        let bound = self.bound(call.method);
        bound.polled = round;
        let entered = (observation.enter(), InHandler::enter(call.depth));
        let handler = bound.handler.as_mut().expect("it has been started");
        let poll = guarded(call.deadline, || poll_replies(handler, cx));
        drop(entered);
        if matches!(poll, Ok(Poll::Pending)) {
            bound.unheld = UNHELD;
        }
        self.follow(&call, observation, poll, (true, false), batch)
    }

    /// Takes the step that follows from a [`guarded`] poll of the call's handler.
    #[inline(always)]
    fn follow(
        &mut self,
        call: &Accepted,
        mut observation: Observation,
        poll: Result<Poll<Replies>, Status>,
        (polled, may_hold): (bool, bool),
        batch: &mut Batch,
    ) -> Outcome {
        match poll {
            Ok(Poll::Ready(Ok((metadata, Body::One(message))))) => {
                observation.end(None);
                Outcome::Answer(Ok((metadata, message)))
            }
            Ok(Poll::Ready(Ok((metadata, Body::Many(replies))))) => {
                let replies = Rest::Stream(metadata, replies);
                Outcome::Unfinished(self.spawn(call, observation, replies, true, batch))
            }
            Ok(Poll::Pending) => {
                Outcome::Unfinished(self.put_off(call, observation, polled, may_hold, batch))
            }
            Ok(Poll::Ready(Err(status))) | Err(status) => {
                let bound = self.bound(call.method);
                // It may have panicked, or hold a request that was refused.
                bound.handler = None;
                let status = bound.route.has_run(status);
                self.fail(call, observation, status)
            }
        }
    }

    #[inline(always)]
    fn fail(&self, call: &Accepted, mut observation: Observation, status: Status) -> Outcome {
        observation.end(Some(&status));
        if call.is_one_way {
            let bound = self.methods[call.method].as_ref().ok();
            (self.server).report_unheard(bound.map(|bound| bound.route.method), &status);
        }
        Outcome::Answer(Err(status))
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
            let key = call.0.key;
            let outcome = state.unlocked(|| self.resume(call, batch, cx));
            settle(state, key, outcome, &mut dispatched);
            return dispatched;
        }
        self.common.admission.shed(&mut state.protocol);
        for place in 0..BATCH {
            state.protocol.resolve(|binding| self.bind(binding));
            let has_room = self.server.has_room();
            let Some((call, request)) = state
                .protocol
                .next_accepted(has_room, || batch.now.instant())
            else {
                break;
            };
            let (key, place) = (call.key, state.protocol.has_accepted().then_some(place));
            let outcome = state.unlocked(|| self.start(&call, request, batch, place, cx));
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
