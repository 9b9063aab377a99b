//! Starts the handlers of one connection: quick ones in place, and the others as tasks.

use std::sync::Arc;
use std::task::Context;
use std::time::Duration;

use super::routes::{Handler, Route, Started};
use super::running::{Running, answer};
use super::serve::Shared;
use crate::connection::{Connection, Dispatch, Dispatched, Incoming, Locked};
use crate::memory::Body;
use crate::protocol::{Accepted, Binding, Key, Reply};
use crate::service::telemetry::{self, Observation};
use crate::sys::clock::Moment;
use crate::types::{self, Expiry, Origin, Request, Response, Status, deadline_passed};

/// The calls that are started for one release of the lock and one reading of the clock.
const BATCH: usize = 16;

/// A batch that takes longer than this sends its methods back to being spawned.
const SLOW: Duration = Duration::from_micros(500);

struct Bound {
    route: Arc<Route>,
    handler: Box<dyn Handler>,
    /// The last round in which it ran in place.
    polled: u64,
}

pub(super) struct Dispatcher {
    server: Arc<Shared>,
    connection: Arc<Connection>,
    /// By the numbers that the client gave them.
    methods: Vec<Result<Bound, Status>>,
    batch: Vec<Accepted>,
    finished: Vec<(Key, Result<Reply, Status>)>,
    /// Calls that have a deadline and outlast the batch.
    timed: Vec<Key>,
    /// Counts the batches.
    round: u64,
}

impl Dispatcher {
    pub(super) fn new(server: Arc<Shared>, connection: Arc<Connection>) -> Self {
        Self {
            server,
            connection,
            methods: Vec::new(),
            batch: Vec::new(),
            finished: Vec::new(),
            timed: Vec::new(),
            round: 0,
        }
    }

    #[cold]
    fn bind(&mut self, bindings: Vec<Binding>) {
        let found = bindings.iter().map(|new| {
            let routes = &self.server.config.routes;
            routes.find((&new.service, &new.name), Some(new.shape()), &new.codec)
        });
        self.methods.extend(found.map(|route| {
            route.map(|route| Bound {
                handler: route.handler(),
                route,
                polled: 0,
            })
        }));
    }

    #[inline(never)]
    fn observe(&self, call: &Accepted, observation: &mut Observation) {
        let bound = self.methods[call.method].as_ref().ok();
        let method = bound.map(|bound| bound.route.method);
        observation.begin_server(method, &call.metadata, self.connection.peer());
    }

    /// Starts one handler, and returns its outcome unless that and `observation` go to a task.
    #[inline]
    fn start(
        &mut self,
        call: Accepted,
        observation: &mut Observation,
        now: Moment,
        cx: &mut Context<'_>,
    ) -> Option<Result<Reply, Status>> {
        let _entered = observation.enter();
        let Accepted { key, deadline, .. } = call;
        let refuse = |status: Status| Some(Err(status.never_ran()));
        let Bound {
            route,
            handler,
            polled,
        } = match &mut self.methods[call.method] {
            Ok(bound) => bound,
            Err(status) => return refuse(status.clone()),
        };
        if deadline.is_some_and(|deadline| deadline <= now.instant()) {
            return refuse(deadline_passed());
        }
        if let Err(status) = self.server.admit() {
            return refuse(status);
        }
        let message = match call.message {
            Some(message) => Body::One(message),
            None => Body::Many(Incoming::new(self.connection.clone(), key).into_stream()),
        };
        let context = types::Context {
            metadata: call.metadata,
            extensions: http::Extensions::new(),
            expiry: deadline.map_or(Expiry::Never, Expiry::At),
            method: Some(route.method),
            origin: Some(self.connection.clone()),
        };
        let in_place = route.runs_in_place();
        if in_place {
            *polled = self.round;
        }
        let started = handler.start(Request { context, message }, in_place.then_some(cx));
        let started = match started {
            // Its extensions may run the user's code when dropped, which is not under the lock here.
            Started::Finished(Ok(Response {
                metadata,
                message: Body::One(message),
                ..
            })) => return Some(Ok((metadata, message))),
            // It may be the error of a call that the handler made, which says nothing of this one.
            Started::Finished(Err(status)) => return Some(Err(status.with_may_have_run(true))),
            unfinished => unfinished,
        };
        self.timed.extend(deadline.map(|_| key));
        let running = Running::new(
            self.server.config.counts.running.enter(),
            self.connection.clone(),
            key,
            std::mem::take(observation),
        );
        tokio::spawn(running.run(route.clone(), started, in_place, deadline));
        None
    }
}

impl Dispatch for Dispatcher {
    #[inline(never)]
    fn dispatch(
        &mut self,
        state: &mut Locked<'_>,
        now: Moment,
        cx: &mut Context<'_>,
    ) -> Dispatched {
        if let Some(bindings) = state.protocol.take_bindings() {
            self.bind(bindings);
        }
        let mut batch = std::mem::take(&mut self.batch);
        while batch.len() < BATCH
            && let Some(call) = state.protocol.next_accepted()
        {
            batch.push(call);
        }
        let mut dispatched = Dispatched::InPlace;
        self.round += 1;
        state.unlocked(|| {
            for call in batch.drain(..) {
                let key = call.key;
                let mut observation = Observation::default();
                if telemetry::observes(|key| call.metadata.contains_key(key)) {
                    self.observe(&call, &mut observation);
                }
                match self.start(call, &mut observation, now, cx) {
                    Some(outcome) => {
                        observation.end(outcome.as_ref().err());
                        self.finished.push((key, outcome));
                    }
                    None => dispatched = Dispatched::Spawned,
                }
            }
        });
        self.batch = batch;
        for (key, outcome) in self.finished.drain(..) {
            answer(state, key, outcome);
        }
        for key in self.timed.drain(..) {
            state.watch_deadline(key);
        }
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
