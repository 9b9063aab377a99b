//! A cluster under turmoil: simulated time and network, and the same run for the same seed.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::stream;
use ringcall::{Channel, Code, Context, Server, Status};
use turmoil::net::{TcpListener, TcpStream};

const SERVERS: [&str; 3] = ["a", "b", "c"];
const KEEPALIVE: Duration = Duration::from_secs(2);

#[ringcall::service]
trait Work {
    /// Sleeps, and says who it is.
    async fn work(&self, cx: &Context, millis: u64) -> Result<(String, u64), Status>;
}

impl Work for &'static str {
    async fn work(&self, cx: &Context, millis: u64) -> Result<(String, u64), Status> {
        tokio::time::sleep(Duration::from_millis(millis)).await;
        Ok((self.to_string(), cx.connection().unwrap().id()))
    }
}

async fn serve(name: &'static str) -> turmoil::Result {
    let listener = TcpListener::bind("0.0.0.0:7000").await?;
    let incoming = stream::unfold(listener, async |listener| {
        Some((listener.accept().await.map(|(stream, _)| stream), listener))
    });
    let server = Server::builder().add_service(WorkServer::new(name));
    let server = server.max_connection_age(Duration::from_secs(7));
    Ok(server.serve_with_incoming(incoming).await?)
}

fn connect(builder: ringcall::ChannelBuilder) -> WorkClient {
    let connector = tower::service_fn(|uri: http::Uri| async move {
        TcpStream::connect(uri.authority().unwrap().as_str()).await
    });
    (builder
        .keepalive(KEEPALIVE)
        .connect_with_connector_lazy(connector))
    .into()
}

fn cluster(seed: u64) -> turmoil::Sim<'static> {
    let mut builder = turmoil::Builder::new();
    let builder = builder.rng_seed(seed).enable_random_order();
    let builder = builder.max_message_latency(Duration::from_millis(20));
    let mut sim = builder
        .simulation_duration(Duration::from_secs(300))
        .build();
    for name in SERVERS {
        sim.host(name, move || serve(name));
    }
    sim
}

/// When each call ended, and how, while servers are cut off and restarted.
fn history(seed: u64) -> Vec<String> {
    let (mut sim, events) = (cluster(seed), Arc::new(Mutex::new(Vec::new())));
    let log = events.clone();
    sim.client("client", async move {
        let work = connect(Channel::balanced(
            SERVERS.map(|name| format!("{name}:7000")),
        ));
        let caller = async |caller: u64| {
            for round in 0..60 {
                let call = work.work((caller * 37 + round * 91) % 400);
                let outcome = call.timeout(Duration::from_millis(350)).await;
                let event = format!("{:?} {caller} {outcome:?}", turmoil::elapsed());
                log.lock().unwrap().push(event);
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        join_all((0..12).map(caller)).await;
        Ok(())
    });
    for millis in 0.. {
        match millis {
            2000 => sim.partition("client", "a"),
            3000 => sim.crash("b"),
            6000 => sim.bounce("b"),
            7000 => sim.repair("client", "a"),
            9000 => SERVERS.into_iter().for_each(|name| sim.bounce(name)),
            _ => {}
        }
        if sim.step().unwrap() {
            break;
        }
    }
    std::mem::take(&mut events.lock().unwrap())
}

#[test]
fn the_same_seed_gives_the_same_run() {
    let (first, other) = (history(1), history(2));
    for outcome in ["Ok((\"a\"", "Ok((\"b\"", "DeadlineExceeded", "Unavailable"] {
        assert!(
            first.iter().any(|event| event.contains(outcome)),
            "{outcome}"
        );
    }
    assert_eq!(history(1), first);
    assert_eq!(history(2), other);
    assert_ne!(first, other);
}

#[test]
fn deadlines_keepalives_and_reconnects_go_by_simulated_time() {
    let mut sim = cluster(0);
    sim.client("client", async {
        // Hosts start in a random order.
        tokio::time::sleep(Duration::from_millis(100)).await;
        let work = connect(Channel::builder("a:7000"));
        let (_, first) = work.work(0).await?;
        let began = turmoil::elapsed();
        let late = work.work(60_000).timeout(Duration::from_secs(3)).await;
        assert_eq!(late.unwrap_err().code(), Code::DeadlineExceeded);
        assert_eq!((turmoil::elapsed() - began).as_secs(), 3);

        turmoil::partition("client", "a");
        let began = turmoil::elapsed();
        assert_eq!(work.work(0).await.unwrap_err().code(), Code::Unavailable);
        assert!((KEEPALIVE / 2..=KEEPALIVE).contains(&(turmoil::elapsed() - began)));
        turmoil::repair("client", "a");
        assert_ne!(work.work(0).await?.1, first);
        Ok(())
    });
    sim.run().unwrap();
}
