//! gRPC's standard health service.

use std::sync::Arc;

use futures_util::stream;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};

use crate::memory::Body;
use crate::server::health::{Health, Record};
use crate::service::codec::Prost;
use crate::service::stub;
use crate::types::{Request, Response, Status};

impl Record {
    fn status(&self, service: &str) -> ServingStatus {
        match self.get(service) {
            Some(true) => ServingStatus::Serving,
            Some(false) => ServingStatus::NotServing,
            None => ServingStatus::ServiceUnknown,
        }
    }
}

impl Health {
    pub(crate) async fn check(
        self: Arc<Self>,
        request: Request<Body>,
    ) -> Result<Response<Body>, Status> {
        let service = service_in(request)?;
        let reply = match self.0.lock().status(&service) {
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
        let start = (self.0.clone(), service_in(request)?, None);
        let changes = stream::unfold(start, |(records, service, told)| async move {
            let news = |record: &Record| {
                let status = record.status(&service);
                (record.stopping || Some(status) != told).then_some(status)
            };
            let status = records.wait_for(news).await;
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
