//! The requests on a server's port that are not calls.

mod timer;
mod web;

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
pub use tonic::body::Body as HttpBody;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Layer, Service, ServiceExt};
pub use web::GrpcService;

use super::ServerBuilder;
use super::serve::Shared;
use crate::transport::Http;
use crate::types::Peer;

type Boxed = BoxCloneSyncService<Request<HttpBody>, Response<HttpBody>, BoxError>;

/// A tower service of HTTP requests, such as an axum router. Every service of that shape is one.
pub trait HttpService: Clone + Send + Sync + 'static {
    #[doc(hidden)]
    fn into_boxed(self) -> Boxed;
}

impl<S, B> HttpService for S
where
    S: Service<Request<HttpBody>, Response = Response<B>> + Clone + Send + Sync + 'static,
    S::Error: Into<BoxError>,
    S::Future: Send + 'static,
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    fn into_boxed(self) -> Boxed {
        let service = self.map_response(|response| response.map(HttpBody::new));
        Boxed::new(service.map_err(Into::into))
    }
}

/// Who answers what is not a call.
#[derive(Debug, Default)]
pub(super) struct Services {
    plain: Option<Boxed>,
    web: Option<Boxed>,
}

impl Services {
    pub(super) fn is_empty(&self) -> bool {
        self.plain.is_none() && self.web.is_none()
    }
}

impl ServerBuilder {
    /// Gives `service` the HTTP/1 and HTTP/2 requests on this port that are not calls. They come
    /// under the same TLS, with the [`Peer`] in their extensions. They meet none of the server's
    /// middleware and do not count toward `max_calls`, so probes get through to a busy server.
    ///
    /// ```
    /// use ringcall::{HttpBody, Server};
    ///
    /// let alive = tower::service_fn(async |_: http::Request<HttpBody>| {
    ///     http::Response::builder().body(String::from("alive"))
    /// });
    /// let builder = Server::builder().http_service(alive);
    /// ```
    pub fn http_service(mut self, service: impl HttpService) -> Self {
        self.http.plain = Some(service.into_boxed());
        self
    }

    /// Takes gRPC-Web through `layer`, which is `tonic_web::GrpcWebLayer` or a stack that ends in
    /// it. The layer gets gRPC-Web's requests and their CORS preflights. It turns on
    /// [`accept_grpc`](Self::accept_grpc), whose middleware and limits the calls then meet.
    pub fn grpc_web(mut self, layer: impl Layer<GrpcService, Service: HttpService>) -> Self {
        self.http.web = Some(layer.layer(GrpcService(())).into_boxed());
        self.accept_grpc(true)
    }
}

/// Answers the requests of one connection.
pub(super) struct Responder {
    server: Arc<Shared>,
    peer: Peer,
    bridge: web::Bridge,
}

impl Responder {
    pub(super) fn new(server: &Arc<Shared>, peer: &Peer) -> Arc<Self> {
        Arc::new(Self {
            server: server.clone(),
            peer: Peer {
                grpc: false,
                ..peer.clone()
            },
            bridge: web::Bridge::default(),
        })
    }

    pub(super) async fn respond(
        self: Arc<Self>,
        mut request: Request<HttpBody>,
    ) -> Response<HttpBody> {
        let Services { plain, web } = &self.server.config.http;
        let web = web.as_ref().filter(|_| web::is_web(&request));
        let Some(service) = web.or(plain.as_ref()) else {
            return empty(StatusCode::NOT_FOUND);
        };
        request.extensions_mut().insert(self.peer.clone());
        request.extensions_mut().insert(self.clone());
        let response = service.clone().oneshot(request).await;
        response.unwrap_or_else(|error| {
            tracing::debug!(?error, "an HTTP service failed");
            empty(StatusCode::INTERNAL_SERVER_ERROR)
        })
    }
}

fn empty(status: StatusCode) -> Response<HttpBody> {
    let mut response = Response::default();
    *response.status_mut() = status;
    response
}

/// Carries one HTTP/1 connection to its end. After `draining` it takes no more requests.
pub(super) async fn carry(server: &Arc<Shared>, http: Http, draining: impl Future<Output = ()>) {
    let (responder, settings) = (Responder::new(server, &http.peer), &server.config.settings);
    let service = hyper::service::service_fn(move |request: Request<_>| {
        let response = responder.clone().respond(request.map(HttpBody::new));
        async { Ok::<_, Infallible>(response.await) }
    });
    let head_limit = usize::try_from(settings.parameters.metadata).unwrap_or(usize::MAX);
    let connection = hyper::server::conn::http1::Builder::new()
        .timer(timer::Timer(http.peer.clock))
        .header_read_timeout(settings.hello_timeout.min(timer::LONGEST))
        // hyper takes no less.
        .max_buf_size(head_limit.max(8192))
        .serve_connection(TokioIo::new(http.stream), service)
        .with_upgrades();
    let mut connection = pin!(connection);
    let end = tokio::select! {
        biased;
        end = &mut connection => end,
        () = draining => {
            connection.as_mut().graceful_shutdown();
            connection.await
        }
    };
    tracing::debug!(peer = ?http.peer, reason = ?end.err(), "disconnected");
}
