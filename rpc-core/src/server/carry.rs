//! One connection of a server, from its hello to its end.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::dispatch::Dispatcher;
use super::in_flight::InFlight;
use super::serve::Shared;
use crate::connection::{self, Connection, Dispatch};
use crate::protocol::Side;
use crate::service::telemetry;
use crate::sys::clock;
use crate::sys::timer::Clock;
use crate::transport::{self, Accepted, Established, Socket};
use crate::types::{Code, Origin, Status};

impl Shared {
    /// Carries one connection until it ends, or has outlived its age and the grace after that.
    /// `chance` is a random number from 0 to 1.
    pub(super) async fn carry(self: Arc<Self>, socket: Socket, chance: f64) {
        let clock = socket.clock();
        // Connections that began together do not all end together.
        let jitter = 0.9 + 0.2 * chance;
        let age = (self.config.max_connection_age).map(|age| {
            Duration::try_from_secs_f64(age.as_secs_f64() * jitter).unwrap_or(Duration::MAX)
        });
        let grace = self.config.max_connection_age_grace;
        let end = age.zip(grace).map(|(age, grace)| age.saturating_add(grace));
        let cut = async {
            after(clock, end).await;
            tracing::debug!("closed a connection after its age and grace");
        };
        self.greet_and_serve(socket, age, cut).await;
    }

    async fn greet_and_serve(
        self: &Arc<Self>,
        socket: Socket,
        age: Option<Duration>,
        cut: impl Future<Output = ()>,
    ) {
        let settings = &self.config.settings;
        let clock = socket.clock();
        let ready_by = clock::after(clock.now(), settings.hello_timeout);
        let serves = |service: &str| self.config.health.admits(service);
        let hello = Box::pin(transport::accept(
            socket,
            self.transport,
            &settings.parameters,
            &settings.transports,
            &serves,
        ));
        let hello = tokio::select! {
            biased;
            () = self.shutdown.signalled() => return,
            hello = clock.timeout(ready_by - clock.now(), hello) => hello,
        };
        let late = || Status::unavailable("the client did not finish its hello in time");
        let aged = after(clock, age);
        // HTTP's futures are boxed, so that other connections' tasks have no room for them.
        match hello.unwrap_or_else(|| Err(late())) {
            Ok(Accepted::Ringcall(established, health_service)) => {
                let unwanted = async {
                    let Some(service) = health_service else {
                        return aged.await;
                    };
                    tokio::select! {
                        biased;
                        () = self.config.health.withdrawn(&service) => {}
                        () = aged => {}
                    }
                };
                self.drive(established, unwanted, cut).await;
            }
            #[cfg(feature = "grpc")]
            Ok(Accepted::Http2(http)) => {
                let stopping = self.shutdown.signalled();
                let carried = Box::pin(super::grpc::carry(self, http, ready_by, stopping, aged));
                futures_util::future::select(carried, pin!(cut)).await;
            }
            #[cfg(feature = "http")]
            Ok(Accepted::Http1(http)) => {
                let draining = async {
                    tokio::select! {
                        biased;
                        () = self.shutdown.signalled() => {}
                        () = aged => {}
                    }
                };
                let carried = Box::pin(super::http::carry(self, http, draining));
                futures_util::future::select(carried, pin!(cut)).await;
            }
            Err(reason) => {
                if let Some(suppressed) = self.turned_away.admit(Instant::now()) {
                    tracing::info!(%reason, suppressed, "turned a connection away");
                }
            }
        }
    }

    /// Carries a connection that has had its hello. Once it is `unwanted`, its client is asked to
    /// make new calls elsewhere. `cut` closes it, but the one-way calls that have arrived still run.
    pub(super) async fn drive(
        self: &Arc<Self>,
        mut established: Established,
        unwanted: impl Future<Output = ()>,
        cut: impl Future<Output = ()>,
    ) {
        let open = self.open(&mut established.peer);
        let settings = &self.config.settings;
        let account = self.budget.account(established.limits.buffered);
        let (connection, companion) =
            Connection::new(established, Side::Server, account, settings.spin);
        let peer = connection.peer();
        tracing::debug!(?peer, "connected");
        let _counted = telemetry::count_connection(Side::Server, connection.clone());
        let dispatchers = Arc::new(InFlight::default());
        let dispatcher = Dispatcher::new(self.clone(), connection.clone(), dispatchers.clone());
        let last = dispatcher.copy();
        let carried = async {
            let mut driven = pin!(connection::drive(connection.clone(), companion, dispatcher));
            let send_away = async {
                unwanted.await;
                connection.lock().ask_to_leave();
                pending().await
            };
            tokio::select! {
                biased;
                reason = &mut driven => reason,
                () = self.shutdown.signalled() => {
                    connection.lock().go_away();
                    driven.await
                }
                never = send_away => never,
            }
        };
        let reason = tokio::select! {
            biased;
            reason = carried => reason,
            () = cut => Status::unavailable("the connection has outlived its age and grace"),
        };
        open.close();
        connection::drain(&connection, last).await;
        // A handler may still be running in a poller.
        dispatchers.idle().await;
        if reason.code() == Code::Unavailable {
            tracing::debug!(?peer, %reason, "disconnected");
        } else if let Some(suppressed) = self.closed.admit(Instant::now()) {
            tracing::warn!(?peer, %reason, suppressed, "closed a connection");
        }
    }
}

/// Waits for `time`, or for ever.
async fn after(clock: Clock, time: Option<Duration>) {
    match time {
        Some(time) => clock.sleep(time).await,
        None => pending().await,
    }
}
