//! The server's end of an HTTP/2 connection.

use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use futures_util::FutureExt;
use h2::server::SendResponse;
use h2::{Ping, RecvStream};
use tokio::sync::Semaphore;

use super::send::Unsent;
use super::{Config, MAX_WINDOW, Memory, Shared, Windows, narrow, ping};
use crate::connection::Settings;
use crate::memory::budget::Account;
use crate::transport::Http;
use crate::types::{Origin, Status};

/// A connection whose client is about to begin HTTP/2.
pub(crate) struct Server<'a> {
    pub(crate) connection: Http,
    pub(crate) settings: &'a Settings,
    pub(crate) config: Config,
    pub(crate) account: Account,
    pub(crate) windows: Windows,
    /// When the `hello_timeout` ends.
    pub(crate) ready_by: Instant,
}

/// A request, which may be a call, and the means of answering it.
pub(crate) struct Arrival {
    pub(crate) request: http::Request<RecvStream>,
    pub(super) respond: SendResponse<Unsent>,
    pub(super) shared: Arc<Shared>,
}

impl Arrival {
    /// Whether its content type is gRPC's.
    #[cfg(feature = "http")]
    pub(crate) fn is_call(&self) -> bool {
        super::headers::codec(self.request.headers()).is_some()
    }

    /// Answers with no body.
    pub(super) fn refuse(mut self, status: http::StatusCode) {
        let mut response = http::Response::new(());
        *response.status_mut() = status;
        // If this fails the client has gone.
        let _ = self.respond.send_response(response, true);
    }
}

impl Server<'_> {
    /// Hands each request to `dispatch`. After `stopping` or `aged` it takes no more, and returns
    /// once the others have ended.
    ///
    /// What `opened` gives is kept for as long as the connection.
    pub(crate) async fn serve<T>(
        self,
        stopping: impl Future<Output = ()>,
        aged: impl Future<Output = ()>,
        opened: impl FnOnce(Arc<dyn Origin>) -> T,
        mut dispatch: impl FnMut(Arrival),
    ) -> Result<(), Status> {
        let (connection, settings, config) = (self.connection, self.settings, self.config);
        let calls = narrow(settings.parameters.calls).max(1);
        let window = self.windows.stream;
        let shared = Arc::new(Shared {
            memory: Some(Memory::new(self.account, self.windows, settings)),
            peer_metadata: connection.header_limit.unwrap_or(u32::MAX),
            handlers: Semaphore::new((calls as usize).min(Semaphore::MAX_PERMITS)),
            ..Shared::new(connection.peer, settings, config)
        });
        let _kept = opened(shared.clone());
        let handshake = h2::server::Builder::new()
            .initial_window_size(window)
            .max_send_buffer_size(window as usize)
            // Wide, so that calls which wait or which nobody reads do not stop the others.
            .initial_connection_window_size(MAX_WINDOW)
            .max_concurrent_streams(calls)
            // h2's own limit would close the connection of a client that drops many calls at once.
            .max_pending_accept_reset_streams((calls as usize).max(1024))
            .max_header_list_size(shared.max_metadata)
            .handshake(connection.stream);
        let (mut stopping, mut aged) = (pin!(stopping.fuse()), pin!(aged.fuse()));
        let late = || Status::unavailable("the client did not begin HTTP/2 in time");
        let clock = shared.peer.clock;
        let time_left = || self.ready_by - clock.now();
        let ready = clock.timeout(time_left(), handshake).await;
        let mut connection = (ready.ok_or_else(late)?).map_err(|error| shared.broken(error))?;
        let mut pings = connection.ping_pong().expect("nobody has taken it");
        let mut silence = pin!(async {
            // h2's handshake reads only the preface. A pong or a call shows that the client goes on.
            let pong = clock.timeout(time_left(), pings.ping(Ping::opaque())).await;
            // While that ping is unanswered, no other can be sent to find a client that has stopped.
            if pong.is_none() && (shared.counters().calls == 0 || config.ping_interval.is_some()) {
                return late();
            }
            ping::silence(pings, config.ping_interval, settings, clock).await
        });
        loop {
            let next = tokio::select! {
                biased;
                next = connection.accept() => next,
                // To a client that is still connecting, a GOAWAY is a failure to connect.
                () = &mut aged, if shared.counters().calls > 0 => {
                    connection.graceful_shutdown();
                    continue;
                }
                () = &mut stopping => {
                    connection.graceful_shutdown();
                    continue;
                }
                status = &mut silence => return Err(status),
            };
            let Some((request, respond)) = next.transpose().map_err(|e| shared.broken(e))? else {
                return Ok(());
            };
            shared.count_call();
            dispatch(Arrival {
                request,
                respond,
                shared: shared.clone(),
            });
        }
    }
}
