//! Dispatches gRPC's calls to the same routes, and adds its standard services to them.

mod descriptors;
mod health;
mod reflection;
mod turns;

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::stream;
use http::request::Parts;
pub(super) use reflection::Reflection;
pub(super) use turns::Turns;

use super::Health;
use super::handler::guarded;
use super::in_flight::Permit;
use super::routes::{Route, Routes};
use super::serve::Shared;
use crate::connection::grpc::{self, Arrival, Exchange, Unread};
use crate::memory::{Body, Payload};
use crate::protocol::Side;
use crate::service::health::{CHECK, SERVICE, WATCH};
use crate::service::middleware::CallResult;
use crate::service::telemetry::{self, Observation, UNKNOWN};
use crate::sys::clock::Moment;
use crate::sys::tickets::{Order, Ticket};
use crate::sys::timer::Clock;
use crate::transport::Http;
use crate::types::nesting::InHandler;
use crate::types::{Code, Context, Peer, Request, Status, Streaming};

impl Routes {
    /// Adds health and reflection, except where the user has added a service of the same name.
    pub(super) fn add_standard_services(&mut self, health: &Health) -> Result<(), Status> {
        let taken: Vec<_> = self.methods().map(|method| method.service()).collect();
        if !taken.contains(&SERVICE) {
            let health = Arc::new(health.clone());
            self.add(&CHECK, &health, Health::check);
            self.add(&WATCH, &health, Health::watch);
            self.describe(SERVICE, tonic_health::pb::FILE_DESCRIPTOR_SET);
        }
        let mut versions = Reflection::VERSIONS.to_vec();
        versions.retain(|(method, _)| !taken.contains(&method.service()));
        for (method, descriptors) in &versions {
            self.describe(method.service(), descriptors);
        }
        let reflection = Arc::new(Reflection::new(&self.descriptors)?);
        for (method, _) in versions {
            self.add(method, &reflection, Reflection::info);
        }
        Ok(())
    }
}

/// Carries one HTTP/2 connection to its end. After `stopping` or `aged` it takes no more requests.
pub(super) async fn carry(
    server: &Arc<Shared>,
    mut connection: Http,
    ready_by: Instant,
    stopping: impl Future<Output = ()>,
    aged: impl Future<Output = ()>,
) {
    let (_open, order) = (server.open(&mut connection.peer), Arc::default());
    let (peer, config) = (connection.peer.clone(), &server.config);
    tracing::debug!(?peer, "connected");
    #[cfg(feature = "http")]
    let responder = (!config.http.is_empty()).then(|| super::http::Responder::new(server, &peer));
    let dispatch = |arrival: Arrival| {
        #[cfg(feature = "http")]
        if let Some(responder) = &responder
            && !(config.accept_grpc && arrival.is_call())
        {
            let responder = responder.clone();
            tokio::spawn(arrival.answer(move |request| responder.respond(request)));
            return;
        }
        if let Some((exchange, head, unread)) = Exchange::begin(arrival) {
            start(server, &peer, &order, exchange, &head, unread);
        }
    };
    let limit = usize::try_from(config.settings.parameters.buffered).unwrap_or(usize::MAX);
    let connection = grpc::Server {
        connection,
        settings: &config.settings,
        config: config.grpc,
        account: server.budget.account(limit),
        windows: server.windows.clone(),
        ready_by,
    };
    let opened = |origin| telemetry::count_connection(Side::Server, origin);
    let end = connection.serve(stopping, aged, opened, dispatch).await;
    tracing::debug!(?peer, reason = ?end.err(), "disconnected");
}

/// Gives a call its task, or refuses it.
fn start(
    server: &Arc<Shared>,
    peer: &Peer,
    order: &Arc<Order>,
    mut exchange: Exchange,
    head: &Parts,
    unread: Unread,
) {
    let route = find(&server.config.grpc_routes, head);
    let mut context = exchange.context(&unread);
    context.metadata = grpc::to_metadata(&head.headers);
    context.method = route.as_ref().ok().map(|route| route.method);
    let mut observation = Observation::default();
    if telemetry::observes(|key| context.metadata.contains_key(key)) {
        observation.begin_server(context.method, &context.metadata, peer);
    }
    let scope = observation.is_open().then(|| observation.scope());
    if scope.is_some() {
        exchange.on_end(move |status| observation.end(Some(status)));
    }
    match route.and_then(|route| Ok((route, admit(server)?))) {
        Ok((route, running)) => {
            let ticket = (route.method.ordered).then(|| order.ticket(route.method.service()));
            let held = (running, ticket);
            let call = answer(server.clone(), exchange, (context, unread), route, held);
            match scope {
                Some(scope) => drop(tokio::spawn(scope.around(Box::pin(call)))),
                None => drop(tokio::spawn(call)),
            }
        }
        Err(status) => exchange.fail(&status),
    }
}

fn find(routes: &Routes, head: &Parts) -> Result<Arc<Route>, Status> {
    let path = head.uri.path();
    let path = path.strip_prefix('/').unwrap_or(path);
    let (service, name) = path.rsplit_once('/').unwrap_or((path, ""));
    let codec = grpc::requested_codec(&head.headers);
    match codec.is_none().then(|| routes.get(service, name)) {
        Some(Ok(route)) => Ok(route.clone()),
        _ => routes.find((service, name), None, codec.unwrap_or_default()),
    }
}

fn admit(server: &Shared) -> Result<Permit, Status> {
    let running = server
        .has_room()
        .then(|| server.config.counts.running.enter());
    running.ok_or_else(|| server.busy())
}

/// The error for a request whose message could not be read. With listing off, it is what a method
/// that the server lacks would give, if the layers refuse that.
async fn unreadable(routes: &Routes, mut context: Context, status: Status) -> Status {
    let hidden = routes.get(UNKNOWN.service(), UNKNOWN.name());
    let (Ok(hidden), Code::Internal | Code::ResourceExhausted) = (hidden, status.code()) else {
        return status;
    };
    context.method = Some(&UNKNOWN);
    let message = Body::One(Payload::default());
    let outcome: CallResult = hidden.call(Request { context, message }).await;
    let refusal = outcome.err().filter(|it| it.code() != Code::Unimplemented);
    refusal.unwrap_or(status)
}

async fn answer(
    server: Arc<Shared>,
    mut exchange: Exchange,
    (mut context, unread): (Context, Unread),
    route: Arc<Route>,
    (running, ticket): (Permit, Option<Ticket>),
) {
    let config = &server.config;
    // They need no message, so a caller whom they refuse has none read or decompressed.
    let intercept = || config.middleware.leading.apply(&mut context);
    if let Ok(Err(status)) | Err(status) = guarded(exchange.deadline(), intercept) {
        return fail(exchange, &status, running);
    }
    // An ordered call takes no memory before its turn, since an earlier one may need that.
    if let Some(ticket) = &ticket {
        tokio::select! {
            biased;
            status = exchange.interrupted() => return fail(exchange, &status, running),
            () = ticket.due() => {}
        }
    }
    let limit = config.decoding_limits.get(route.method.service()).copied();
    let (message, charge) = match exchange
        .read(route.method, unread, limit, route.reply_size.expected())
        .await
    {
        Ok(read) => read,
        Err(status) => {
            let status = Box::pin(unreadable(&config.grpc_routes, context, status)).await;
            return fail(exchange, &status, running);
        }
    };
    let running = (running, charge);
    let (deadline, mut turn) = (exchange.deadline(), None);
    // What a handler costs is real time, which must make no difference under another clock.
    let is_real = |peer: &Peer| peer.clock == Clock::System;
    if route.cost() >= turns::COSTLY && context.peer().is_some_and(is_real) {
        let waiting = async {
            tokio::select! {
                biased;
                status = exchange.interrupted() => Err(status),
                turn = server.turns.take(route.cost(), deadline) => Ok(turn),
            }
        };
        match Box::pin(waiting).await {
            Ok(own) => turn = Some(own),
            Err(status) => return fail(exchange, &status, running),
        }
    }
    let request = Request { context, message };
    let mut unanswered = Some(exchange);
    // The client hears of it at once, even if the handler goes on.
    let interrupted = async {
        let exchange = unanswered.as_mut().expect("only this takes it");
        let status = exchange.interrupted().await;
        unanswered
            .take()
            .into_iter()
            .for_each(|it| it.fail(&status));
        status
    };
    let mut handler = pin!(route.call(request));
    let mut busy = Duration::ZERO;
    let handler = poll_fn(|cx| {
        let (_turn, _nested, began) = (turn.take(), InHandler::enter(0), Moment::now());
        let poll = handler.as_mut().poll(cx);
        busy += Moment::now().since(began);
        poll
    });
    let outcome = route.supervise(handler, interrupted).await;
    route.note_cost(busy);
    if let Ok(Body::One(reply)) = outcome.as_ref().map(|response| response.get_ref()) {
        route.reply_size.note(reply.len());
    }
    let Some(exchange) = unanswered else { return };
    let guard = |body| match body {
        Body::Many(mut replies) => Body::Many(Streaming::new(stream::poll_fn(move |cx| {
            guarded(deadline, || replies.poll_with_trailers(cx))?
        }))),
        one => one,
    };
    match outcome {
        Ok(response) => exchange.reply(response.map(guard), running).await,
        Err(status) => fail(exchange, &status, running),
    }
}

/// The call leaves the server's count first, so that whoever has its answer finds room.
fn fail(exchange: Exchange, status: &Status, running: impl Sized) {
    drop(running);
    exchange.fail(status);
}
