//! Connects to a gRPC server, and follows its health.

use std::future::{pending, poll_fn};
use std::sync::Arc;
use std::task::Poll;

use futures_util::FutureExt;
use tokio::sync::oneshot;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};

use super::ChannelBuilder;
use super::subchannel::{Carrier, Driver};
use crate::connection::grpc::Client;
use crate::service::codec::Prost;
use crate::service::health::WATCH;
use crate::service::stub;
use crate::transport::not_serving;
use crate::types::{Address, Request, Status, Streaming};

type Reports = Streaming<HealthCheckResponse>;

pub(super) async fn dial(
    address: Address,
    config: &ChannelBuilder,
) -> Result<(Carrier, Driver), Status> {
    let (mut client, connection) = Client::connect(&address, &config.settings, config.grpc).await?;
    let mut connection = connection.boxed();
    let service = config.settings.transports.health_service.clone();
    let mut reports = None;
    // With room for one call, the watch would leave none for the others.
    if let Some(service) = service.filter(|_| client.max_calls() > 1) {
        reports = tokio::select! {
            biased;
            end = &mut connection => {
                return Err(end.unwrap_or_else(|| Status::unavailable("the server hung up")));
            }
            first = watch(&client, service) => first?,
        };
    }
    tracing::info!(%address, "connected");
    let (alive, dropped) = oneshot::channel();
    client.hold(alive);
    let client = Arc::new(client);
    let weak = Arc::downgrade(&client);
    // The watch is a call, so it must end for the connection to close.
    let follow = async move {
        let Some(mut reports) = reports else {
            return pending().await;
        };
        // This is polled whenever the connection has been, and so sees a GOAWAY.
        let sent_away = poll_fn(
            |_| match weak.upgrade().is_some_and(|it| it.takes_calls()) {
                true => Poll::Pending,
                false => Poll::Ready(()),
            },
        );
        let withdrawn = async {
            while let Ok(Some(report)) = reports.message().await {
                if !serves(report) {
                    return weak.upgrade().iter().for_each(|client| client.retire());
                }
            }
        };
        tokio::select! {
            biased;
            () = withdrawn => {}
            () = sent_away => {}
            _ = dropped => {}
        }
        drop(reports);
        pending().await
    };
    let driver = async move {
        let reason = tokio::select! {
            biased;
            reason = connection => reason,
            never = follow => never,
        };
        tracing::debug!(%address, ?reason, "disconnected");
    };
    Ok((Carrier::Grpc(client), driver.boxed()))
}

/// Fails if the server is not serving. One that has no health service, or refuses to tell, is taken
/// to be serving.
async fn watch(client: &Client, service: String) -> Result<Option<Reports>, Status> {
    let request = stub::send_request::<Prost, _>(Request::new(HealthCheckRequest { service }))?;
    let Ok(reports) = stub::replies::<Prost, _>(client.call(&WATCH, request).await) else {
        return Ok(None);
    };
    let mut reports = reports.into_inner();
    match reports.message().await.ok().flatten().map(serves) {
        Some(false) => Err(not_serving()),
        told => Ok(told.map(|_| reports)),
    }
}

fn serves(report: HealthCheckResponse) -> bool {
    use ServingStatus::{ServiceUnknown, Serving};
    matches!(report.status(), Serving | ServiceUnknown)
}
