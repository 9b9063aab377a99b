//! gRPC's standard health service.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::stream;
use tokio::sync::watch;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};

use crate::memory::Body;
use crate::service::codec::Prost;
use crate::service::stub;
use crate::types::{Method, Request, Response, Status};

/// What a server tells gRPC's health checks. Clones are the same record.
///
/// Every service of the server starts out as serving, and so does the server as a whole, whose
/// name is `""`. From the signal to shut down, none is.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), ringcall::Status> {
/// let server = ringcall::Server::builder().accept_grpc(true).bind("127.0.0.1:0").await?;
/// let health = server.health();
/// tokio::spawn(server.serve());
/// health.set_serving("", false); // Load balancers now send their calls elsewhere.
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug, Default)]
pub struct Health(watch::Sender<Record>);

#[derive(Debug, Default)]
struct Record {
    serving: HashMap<String, bool>,
    stopping: bool,
}

impl Record {
    fn status(&self, service: &str) -> ServingStatus {
        match self.serving.get(service) {
            Some(true) if !self.stopping => ServingStatus::Serving,
            Some(_) => ServingStatus::NotServing,
            None => ServingStatus::ServiceUnknown,
        }
    }
}

impl Health {
    pub(crate) const SERVICE: &str = "grpc.health.v1.Health";
    pub(crate) const DESCRIPTORS: &[u8] = tonic_health::pb::FILE_DESCRIPTOR_SET;
    pub(crate) const fn methods() -> [&'static Method; 2] {
        static CHECK: Method = stub::method::<Prost>(Health::SERVICE, "Check", false, false);
        static WATCH: Method = stub::method::<Prost>(Health::SERVICE, "Watch", false, true);
        [&CHECK, &WATCH]
    }

    /// Says whether `service`, which may be any name, is fit for calls. It stops no call.
    pub fn set_serving(&self, service: impl Into<String>, serving: bool) {
        self.0.send_modify(|record| {
            record.serving.insert(service.into(), serving);
        });
    }

    /// Tells the watchers that nothing serves, and ends their streams, which would hold up a
    /// shutdown.
    pub(crate) fn stop(&self) {
        self.0.send_modify(|record| record.stopping = true);
    }

    pub(crate) async fn check(
        self: Arc<Self>,
        request: Request<Body>,
    ) -> Result<Response<Body>, Status> {
        let service = service_in(request)?;
        let reply = match self.0.borrow().status(&service) {
            ServingStatus::ServiceUnknown => Err(Status::not_found(format!(
                "the server has no service {service:.200}"
            ))),
            status => Ok(Response::new(response(status))),
        };
        stub::respond::<Prost, _>(reply)
    }

    pub(crate) async fn watch(
        self: Arc<Self>,
        request: Request<Body>,
    ) -> Result<Response<Body>, Status> {
        let start = (self.0.subscribe(), service_in(request)?, None);
        let changes = stream::unfold(start, |(mut records, service, told)| async move {
            let news = |record: &Record| record.stopping || Some(record.status(&service)) != told;
            let status = records.wait_for(news).await.ok()?.status(&service);
            let item = match Some(status) == told {
                true => Err(Status::unavailable("the server is shutting down")),
                false => Ok(response(status)),
            };
            Some((item, (records, service, Some(status))))
        });
        stub::respond_stream::<Prost, _>(Ok(Response::new(changes)))
    }
}

fn service_in(request: Request<Body>) -> Result<String, Status> {
    let request = stub::request::<Prost, HealthCheckRequest>(request)?;
    Ok(request.into_inner().service)
}

fn response(status: ServingStatus) -> HealthCheckResponse {
    HealthCheckResponse {
        status: status.into(),
    }
}
