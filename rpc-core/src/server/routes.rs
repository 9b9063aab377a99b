//! The table of methods, and what is known of the time that each takes.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};
use std::time::Duration;

use super::handler::{Factory, typed};
use crate::memory::Body;
use crate::protocol::ReplySize;
use crate::service::telemetry::UNKNOWN;
use crate::types::{Code, Method, Request, Response, Shape, Status};

/// Quick finishes in a row that earn a method the right to run in a poller.
const QUICK_CALLS: u8 = 16;

/// The longest that such a finish may take.
const QUICK: Duration = Duration::from_micros(20);

/// A handler that takes longer than this is worth a task, if other calls wait behind it.
const WEIGHTY: Duration = Duration::from_micros(4);

/// What a call is taken to cost before one has been timed, and the most that one counts for.
const FIRST_COST: Duration = Duration::from_micros(50);
const MAX_COST: Duration = Duration::from_millis(10);

/// A set of methods that a server can add. Generated servers implement it.
pub trait Service {
    /// Adds each method to `routes`.
    fn register(self, routes: &mut Routes);
}

/// A server's methods.
pub struct Routes {
    services: HashMap<&'static str, HashMap<&'static str, Arc<Route>>>,
    repeated: Option<&'static Method>,
    /// Services' names, each with an encoded `FileDescriptorSet`.
    pub(super) descriptors: Vec<(&'static str, &'static [u8])>,
    /// Services' names, each with its own middleware and limits.
    pub(super) options: Vec<(&'static str, crate::service::middleware::Options)>,
    /// The methods that are not `Send`, each with its thread.
    pub(super) local: Vec<(&'static Method, std::thread::ThreadId)>,
}

impl Routes {
    pub(super) fn new() -> Self {
        Self {
            services: HashMap::new(),
            repeated: None,
            descriptors: Vec::new(),
            options: Vec::new(),
            local: Vec::new(),
        }
    }

    /// Has `handler` answer `method`. Its bodies are streams exactly where the method's shape says.
    pub fn add<S, F>(
        &mut self,
        method: &'static Method,
        service: &Arc<S>,
        handler: impl Fn(Arc<S>, Request<Body>) -> F + Copy + Send + Sync + 'static,
    ) where
        S: Send + Sync + 'static,
        F: Future<Output = Result<Response<Body>, Status>> + Send + 'static,
    {
        self.insert(method, typed(service.clone(), handler));
    }

    /// Lists `service` in gRPC's reflection. `descriptors` is an encoded `FileDescriptorSet` with
    /// its file and all that it imports.
    pub fn describe(&mut self, service: &'static str, descriptors: &'static [u8]) {
        self.descriptors.push((service, descriptors));
    }

    pub(super) fn insert(&mut self, method: &'static Method, factory: Factory) {
        let route = Arc::new(Route {
            method,
            factory: std::sync::Mutex::new(factory),
            quick_calls: AtomicU8::new(0),
            weighty_calls: AtomicU8::new(0),
            cost: AtomicU64::new(FIRST_COST.as_nanos() as u64),
            reply_size: Arc::default(),
        });
        let methods = self.services.entry(method.service()).or_default();
        if methods.insert(method.name(), route).is_some() {
            self.repeated = Some(method);
        }
    }

    pub(super) fn check(&self) -> Result<(), Status> {
        self.check_local()?;
        self.repeated.map_or(Ok(()), |method| {
            let problem =
                format!("{method} was added twice; give one of the services another name");
            Err(Status::already_exists(problem))
        })
    }

    pub(super) fn routes(&self) -> impl Iterator<Item = &Arc<Route>> {
        self.services.values().flat_map(HashMap::values)
    }

    pub(super) fn methods(&self) -> impl Iterator<Item = &'static Method> {
        self.routes().map(|route| route.method)
    }

    pub(super) fn get(&self, service: &str, name: &str) -> Result<&Arc<Route>, Status> {
        let missing = |what| Status::unimplemented(format!("the server has no {what}"));
        let methods = self.services.get(service);
        let methods = methods.ok_or_else(|| missing(format!("service {service:?}")))?;
        let route = methods.get(name);
        route.ok_or_else(|| missing(format!("method {name:?} in {service}")))
    }

    /// Has one route answer every call to a method that the server lacks. It stands behind the
    /// middleware like any other, so a caller who is refused cannot tell which names are real.
    pub(super) fn hide_names(&mut self) {
        self.add(&UNKNOWN, &Arc::new(()), |_, _| {
            std::future::ready(Err(Status::unimplemented("the server has no such method")))
        });
    }

    /// The route of the method that a client describes, or the error that its calls get. A gRPC
    /// client gives no shape.
    pub(super) fn find(
        &self,
        (service, name): (&str, &str),
        shape: Option<Shape>,
        codec: &str,
    ) -> Result<Arc<Route>, Status> {
        let matching = self.get(service, name).and_then(|route| {
            let method = route.method;
            let shape = shape.unwrap_or(method.shape());
            if method.shape() != shape || !method.codec().eq_ignore_ascii_case(codec) {
                return Err(Status::unimplemented(format!(
                    "{method} is {:?} with codec {:?} on the server, but {shape:?} with codec {codec:.100?} on the client",
                    method.shape(),
                    method.codec(),
                )));
            }
            Ok(route)
        });
        let hidden = |error| self.get(UNKNOWN.service(), UNKNOWN.name()).or(Err(error));
        matching.or_else(hidden).cloned()
    }
}

impl std::fmt::Debug for Routes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_set().entries(self.services.keys()).finish()
    }
}

pub(super) struct Route {
    pub(super) method: &'static Method,
    factory: std::sync::Mutex<Factory>,
    quick_calls: AtomicU8,
    /// One bit for each of the last calls that were timed.
    weighty_calls: AtomicU8,
    cost: AtomicU64,
    pub(super) reply_size: Arc<ReplySize>,
}

impl Route {
    pub(super) fn factory(&self) -> Factory {
        crate::sys::lock(&self.factory).clone()
    }

    pub(super) fn set_factory(&self, factory: Factory) {
        *crate::sys::lock(&self.factory) = factory;
    }

    /// Waits for `handler`, and drops it if the call is `interrupted` first. One that runs to
    /// completion is waited for all the same, so that it keeps its place within the limits.
    pub(super) async fn supervise<T>(
        &self,
        handler: impl Future<Output = Result<T, Status>>,
        interrupted: impl Future<Output = Status>,
    ) -> Result<T, Status> {
        let mut handler = pin!(handler);
        let status = tokio::select! {
            biased;
            outcome = &mut handler => return outcome,
            status = interrupted => status,
        };
        match self.method.run_to_completion {
            true => handler.await,
            false => Err(status),
        }
    }

    /// Marks the error of a handler as that of a call that has run. It may be the error of another
    /// call, which says nothing of this one.
    #[cold]
    pub(super) fn has_run(&self, error: Status) -> Status {
        let is_absent = std::ptr::eq(self.method, &UNKNOWN) && error.code() == Code::Unimplemented;
        let has_run = !is_absent && !error.is_refused_by_stub();
        error.with_may_have_run(has_run)
    }

    #[inline]
    pub(super) fn runs_in_place(&self) -> bool {
        self.quick_calls.load(Ordering::Relaxed) >= QUICK_CALLS
    }

    #[inline]
    pub(super) fn is_weighty(&self) -> bool {
        self.weighty_calls.load(Ordering::Relaxed) & 0b111 == 0b111
    }

    /// Notes how long a handler's first poll took.
    pub(super) fn weigh(&self, first_poll: Duration) {
        let before = self.weighty_calls.load(Ordering::Relaxed);
        let after = before << 1 | u8::from(first_poll > WEIGHTY);
        if after != before {
            self.weighty_calls.store(after, Ordering::Relaxed);
        }
    }

    /// The same for one that was spawned.
    pub(super) fn record(&self, first_poll: Duration) {
        self.weigh(first_poll);
        if first_poll > QUICK || self.method.always_spawn {
            self.demote();
        } else if !self.runs_in_place() {
            self.quick_calls.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// The nanoseconds for which a call's task has lately kept a thread busy.
    pub(super) fn cost(&self) -> u64 {
        self.cost.load(Ordering::Relaxed)
    }

    /// Notes that time of one call. Cores share it, so it is written only when it is far off.
    pub(super) fn note_cost(&self, busy: Duration) {
        let (before, now) = (self.cost(), busy.min(MAX_COST).as_nanos() as u64);
        if before.abs_diff(now) > before / 4 + 1000 {
            self.cost.store((3 * before + now) / 4, Ordering::Relaxed);
        }
    }

    pub(super) fn demote(&self) {
        self.quick_calls.store(0, Ordering::Relaxed);
    }
}
