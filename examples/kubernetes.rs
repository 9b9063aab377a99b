//! A service as it runs on Kubernetes: probes and metrics on its own port, certificates that
//! rotate, discovery, and a shutdown that fails no call. docs/kubernetes.md has the manifests.
//!
//! ```text
//! cargo run --example kubernetes --features kubernetes -- serve 127.0.0.1:7000
//! cargo run --example kubernetes --features kubernetes -- call dns:///localhost:7000
//! ```
//!
//! With `TLS_DIR` set, both use mutual TLS from `tls.crt`, `tls.key` and `ca.crt` in that folder.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::time::Duration;

use axum::http::StatusCode;
use axum::routing::get;
use metrics_exporter_prometheus::PrometheusBuilder;
use ringcall::{
    Certificate, Channel, ClientTlsConfig, Code, Identity, Request, Server, ServerTlsConfig,
    Status, telemetry,
};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;

#[ringcall::service]
trait Pods {
    /// The name of the pod that answers.
    async fn name(&self) -> Result<String, Status>;
}

struct Pod(String);

impl Pods for Pod {
    async fn name(&self) -> Result<String, Status> {
        Ok(self.0.clone())
    }
}

/// The files of a mounted secret. Each new connection uses what they hold then.
fn secret(folder: &Path) -> (Identity, Certificate) {
    let identity = Identity::from_pem_files(folder.join("tls.crt"), folder.join("tls.key"));
    (identity, Certificate::from_pem_file(folder.join("ca.crt")))
}

async fn serve(address: &str, tls: Option<PathBuf>) -> Result<(), Box<dyn Error>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let metrics = PrometheusBuilder::new().install_recorder()?;
    telemetry::enable_metrics()?;

    let mut builder = Server::builder().accept_grpc(true);
    let (health, readiness) = (builder.health(), builder.health());
    let ready = async move || match readiness.is_serving("") {
        true => StatusCode::OK,
        false => StatusCode::SERVICE_UNAVAILABLE,
    };
    let router = axum::Router::new()
        .route("/livez", get(async || StatusCode::OK))
        .route("/readyz", get(ready))
        .route("/metrics", get(async move || metrics.render()));

    // The kubelet shows no certificate, so the port lets it in, and the service checks for one.
    let is_mutual = tls.is_some();
    if let Some((identity, ca)) = tls.as_deref().map(secret) {
        let config = ServerTlsConfig::new().identity(identity).client_ca_root(ca);
        builder = builder.tls_config(config.client_auth_optional(true))?;
    }
    let authenticate = move |request: Request<()>| match request.peer_certs() {
        None if is_mutual => Err(Status::unauthenticated("show a certificate")),
        _ => Ok(request),
    };
    let pod = Pod(std::env::var("HOSTNAME").unwrap_or("this host".into()));
    let server = builder
        .add_service(PodsServer::with_interceptor(pod, authenticate))
        .http_service(router)
        .max_connection_age(Duration::from_secs(300))
        .bind(address)
        .await?;
    println!("listening at {}", server.local_addr());

    let drained = async {
        terminate.recv().await;
        // Balanced clients leave at once. The others come until Kubernetes has rerouted them.
        health.set_serving("", false);
        sleep(Duration::from_secs(3)).await;
    };
    Ok(server.serve_with_shutdown(drained).await?)
}

/// Tries a call again while its servers are unavailable. It is for calls that may run twice.
async fn retry<T>(call: impl AsyncFn() -> Result<T, Status>) -> Result<T, Status> {
    for pause in [50, 200, 800] {
        match call().await {
            Err(status) if status.code() == Code::Unavailable => {
                sleep(Duration::from_millis(fastrand::u64(pause / 2..pause))).await;
            }
            outcome => return outcome,
        }
    }
    call().await
}

/// Makes a second call if the first takes longer than `delay`, and cancels the slower one.
async fn hedge<T>(delay: Duration, call: impl AsyncFn() -> Result<T, Status>) -> Result<T, Status> {
    tokio::select! {
        first = call() => first,
        second = async { sleep(delay).await; call().await } => second,
    }
}

async fn call(address: &str, tls: Option<PathBuf>) -> Result<(), Box<dyn Error>> {
    let mut builder = Channel::balanced([address]).timeout(Duration::from_secs(5));
    if let Some((identity, ca)) = tls.as_deref().map(secret) {
        builder =
            builder.tls_config(ClientTlsConfig::new().identity(identity).ca_certificate(ca))?;
    }
    let pods = PodsClient::from(builder.lazy());
    for _ in 0..10 {
        let hedged = async || hedge(Duration::from_millis(20), async || pods.name().await).await;
        println!("{} answered", retry(hedged).await?);
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let tls = std::env::var_os("TLS_DIR").map(PathBuf::from);
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [role, address] if role == "serve" => serve(address, tls).await,
        [role, address] if role == "call" => call(address, tls).await,
        _ => Err("usage: kubernetes serve|call ADDRESS".into()),
    }
}
