//! gRPC-Web, whose layer turns its requests into gRPC's.
//!
//! Those go to the server over HTTP/2 in memory, so that they meet the same code, limits and
//! deadlines as any other gRPC call.

use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use http::header::{ACCESS_CONTROL_REQUEST_HEADERS, CONTENT_TYPE};
use http::{Method, Request, Response, Uri, Version};
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::sync::Mutex;
use tower::{BoxError, Service};

use super::{HttpBody, Responder};
use crate::sys::clock;
use crate::transport::Http;
use crate::types::Peer;

/// The bytes that may be on their way in each direction, beyond HTTP/2's own buffers.
const PIPE: usize = 64 << 10;

pub(super) fn is_web(request: &Request<HttpBody>) -> bool {
    let name = match *request.method() {
        Method::OPTIONS => ACCESS_CONTROL_REQUEST_HEADERS,
        _ => CONTENT_TYPE,
    };
    let mut values = request.headers().get_all(name).into_iter();
    let names_it = |word: &[u8]| word.eq_ignore_ascii_case(b"grpc-web");
    values.any(|value| value.as_bytes().windows(8).any(names_it))
}

/// A server's calls as an HTTP service, for the layer of [`grpc_web`](crate::ServerBuilder::grpc_web)
/// to wrap.
#[derive(Clone, Debug)]
pub struct GrpcService(pub(super) ());

impl Service<Request<HttpBody>> for GrpcService {
    type Response = Response<HttpBody>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Self::Response, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<HttpBody>) -> Self::Future {
        Box::pin(async move {
            let responder = request.extensions_mut().remove::<Arc<Responder>>();
            let responder = responder.ok_or("a layer has dropped the request's extensions")?;
            let uri = Uri::builder().scheme("http").authority("localhost");
            *request.uri_mut() = uri.path_and_query(request.uri().path()).build()?;
            *request.version_mut() = Version::HTTP_2;
            let response = responder.connect().await?.send_request(request).await?;
            Ok(response.map(HttpBody::new))
        })
    }
}

/// One connection's way to the server's calls, once it has made one.
#[derive(Default)]
pub(super) struct Bridge(Mutex<Option<SendRequest<HttpBody>>>);

impl Responder {
    async fn connect(&self) -> Result<SendRequest<HttpBody>, BoxError> {
        let mut bridge = self.bridge.0.lock().await;
        if let Some(open) = bridge.as_ref().filter(|it| !it.is_closed()) {
            return Ok(open.clone());
        }
        let (near, far) = tokio::io::duplex(PIPE);
        let http = Http {
            stream: Box::new(far),
            peer: Peer {
                grpc: true,
                ..self.peer.clone()
            },
            header_limit: None,
        };
        let server = self.server.clone();
        let settings = &self.server.config.settings;
        let ready_by = clock::after(self.peer.clock.now(), settings.hello_timeout);
        // It ends with its client, which ends once this connection and its calls have.
        tokio::spawn(async move {
            let never = std::future::pending;
            crate::server::grpc::carry(&server, http, ready_by, never(), never()).await;
        });
        let handshake = Builder::new(TokioExecutor::new())
            .initial_stream_window_size(PIPE as u32)
            .initial_connection_window_size(i32::MAX as u32)
            .max_header_list_size(settings.parameters.metadata.try_into().unwrap_or(u32::MAX))
            .handshake(TokioIo::new(near));
        let (sender, connection) = handshake.await?;
        tokio::spawn(connection);
        Ok(bridge.insert(sender).clone())
    }
}
