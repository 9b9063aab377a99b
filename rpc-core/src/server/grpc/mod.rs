//! Dispatches gRPC's calls to the same routes, and adds its standard services to them.

mod health;
mod reflection;

use std::sync::Arc;

use futures_util::stream;
use h2::RecvStream;
pub use health::Health;
pub(super) use reflection::Reflection;

use super::in_flight::Permit;
use super::routes::{Route, Routes, guarded};
use super::serve::Shared;
use crate::connection::grpc::{self, Exchange};
use crate::memory::Body;
use crate::protocol::{Budget, Side};
use crate::service::telemetry::{self, Observation};
use crate::transport::Http2;
use crate::types::{Status, Streaming};

impl Routes {
    /// Adds health and reflection, except where the user has added a service of the same name.
    pub(super) fn add_standard_services(&mut self, health: &Health) -> Result<(), Status> {
        let taken: Vec<_> = self.methods().map(|method| method.service()).collect();
        if !taken.contains(&Health::SERVICE) {
            let ([check, watch], health) = (Health::methods(), Arc::new(health.clone()));
            self.add(check, &health, Health::check);
            self.add(watch, &health, Health::watch);
            self.describe(Health::SERVICE, Health::DESCRIPTORS);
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
        for service in self.methods().map(|method| method.service()).chain([""]) {
            health.set_serving(service, true);
        }
        Ok(())
    }
}

/// Carries one gRPC connection to its end.
pub(super) async fn carry(
    server: &Arc<Shared>,
    connection: Http2,
    budget: Budget,
    stopping: impl Future<Output = ()>,
) {
    let peer = connection.peer.clone();
    tracing::debug!(?peer, "connected");
    let dispatch = |mut exchange: Exchange, request: http::Request<RecvStream>| {
        let route = find(server, &request);
        let method = route.as_ref().ok().map(|route| route.method);
        let mut observation = Observation::default();
        if telemetry::observes(|key| request.headers().contains_key(key)) {
            observation.begin_server(method, &grpc::to_metadata(request.headers()), &peer);
        }
        let scope = observation.scope();
        if observation.is_open() {
            exchange.on_end(move |status| observation.end(Some(status)));
        }
        match route.and_then(|route| Ok((route, admit(server)?))) {
            Ok((route, running)) => {
                tokio::spawn(scope.around(answer(exchange, request, route, running)));
            }
            Err(status) => exchange.fail(&status),
        }
    };
    let settings = &server.config.settings;
    let end = grpc::serve(
        connection,
        settings,
        server.config.ping_interval,
        budget,
        stopping,
        |origin| telemetry::count_connection(Side::Server, origin),
        dispatch,
    )
    .await;
    tracing::debug!(?peer, reason = ?end.err(), "disconnected");
}

fn find(server: &Shared, request: &http::Request<RecvStream>) -> Result<Arc<Route>, Status> {
    let path = request.uri().path();
    let path = path.strip_prefix('/').unwrap_or(path);
    let name = path.rsplit_once('/').unwrap_or((path, ""));
    let codec = grpc::codec(request.headers()).unwrap_or_default();
    server.config.routes.find(name, None, codec)
}

fn admit(server: &Shared) -> Result<Permit, Status> {
    server.admit()?;
    Ok(server.config.counts.running.enter())
}

async fn answer(
    mut exchange: Exchange,
    request: http::Request<RecvStream>,
    route: Arc<Route>,
    running: Permit,
) {
    let (request, charge) = match exchange.read(route.method, request).await {
        Ok(read) => read,
        Err(status) => return fail(exchange, &status, running),
    };
    let running = (running, charge);
    let deadline = exchange.deadline();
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
    let outcome = route.supervise(route.call(request), interrupted).await;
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
