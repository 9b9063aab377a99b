//! What the Prometheus exporter's recorder is told.

use std::time::Duration;

use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use ringcall::telemetry::{enable_metrics, flush_metrics};
use ringcall::{Channel, Code, Status};

use crate::relay::{RelayClient, SCHEMES, in_own_process, serve, until};

const CALLS: &str = "ringcall_calls_total";
const CLIENT: &str = "side=\"client\"";
const SERVER: &str = "side=\"server\"";

struct Scraper(PrometheusHandle);

impl Scraper {
    /// Switches metrics on, if this is the process that is to run the test.
    fn install() -> Option<Self> {
        in_own_process().then(|| {
            let handle = PrometheusBuilder::new().install_recorder().unwrap();
            enable_metrics().unwrap();
            Self(handle)
        })
    }

    /// The sum of the series that have all of `words`.
    fn sum(&self, words: &[&str]) -> f64 {
        flush_metrics();
        let scrape = self.0.render();
        let series = scrape.lines().filter(|line| !line.starts_with('#'));
        let series = series.filter(|line| words.iter().all(|word| line.contains(word)));
        let value = |line: &str| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap();
        series.map(value).sum()
    }
}

#[tokio::test]
async fn calls_are_counted_by_method_and_code_on_both_sides() {
    let Some(scraper) = Scraper::install() else {
        return;
    };
    for scheme in SCHEMES {
        let (_, client) = serve(scheme).await;
        for _ in 0..100 {
            assert_eq!(client.look().await.unwrap(), (None, None));
        }
        (client.fail(Code::NotFound.into(), "no".into()).await).unwrap_err();
        client.count(2).await.unwrap().trailers().await.unwrap_err();
    }
    for side in [CLIENT, SERVER] {
        assert_eq!(scraper.sum(&[CALLS, side, "Relay/look", "\"OK\""]), 300.0);
        assert_eq!(scraper.sum(&[CALLS, side, "Relay/fail", "NOT_FOUND"]), 3.0);
        assert_eq!(scraper.sum(&[CALLS, side, "Relay/count", "DATA_LOSS"]), 3.0);
        for all in [CALLS, "seconds_count", "le=\"+Inf\"", "calls_begun"] {
            assert_eq!(scraper.sum(&[all, side]), 306.0, "{all}");
        }
    }
}

#[tokio::test]
async fn calls_that_time_out_or_are_dropped_or_never_connect_count_too() {
    let Some(scraper) = Scraper::install() else {
        return;
    };
    for (round, scheme) in (1..).zip(SCHEMES) {
        let (_, client) = serve(scheme).await;
        let late = client.hang().timeout(Duration::from_millis(300));
        late.await.unwrap_err();
        drop(client.count(u64::MAX).await.unwrap());
        tokio::select! {
            biased;
            _ = client.hang() => unreachable!(),
            _ = client.look() => {}
        }
        until(|| scraper.sum(&[CALLS, SERVER]) == f64::from(4 * round)).await;
    }
    assert_eq!(scraper.sum(&[CALLS, SERVER, "\"OK\""]), 3.0);
    assert_eq!(scraper.sum(&[CALLS, CLIENT, "DEADLINE_EXCEEDED"]), 3.0);
    assert_eq!(scraper.sum(&[CALLS, CLIENT, "CANCELLED"]), 6.0);
    assert!(scraper.sum(&[CLIENT, "hang", "le=\"0.2\""]) <= 3.0);
    assert!((0.8..90.0).contains(&scraper.sum(&[CLIENT, "hang", "seconds_sum"])));

    let nowhere = RelayClient::from(Channel::lazy("no port"));
    nowhere.look().await.unwrap_err();
    assert_eq!(scraper.sum(&[CALLS, CLIENT, "INVALID_ARGUMENT"]), 1.0);
}

#[ringcall::service]
trait Stranger {
    async fn knock(&self) -> Result<(), Status>;
}

#[tokio::test]
async fn a_method_that_the_server_lacks_makes_no_label_there() {
    let Some(scraper) = Scraper::install() else {
        return;
    };
    for scheme in SCHEMES {
        let stranger = StrangerClient::connect(serve(scheme).await.0).await;
        stranger.unwrap().knock().await.unwrap_err();
    }
    assert_eq!(
        scraper.sum(&[CALLS, SERVER, "\"_OTHER\"", "UNIMPLEMENTED"]),
        3.0
    );
    assert_eq!(scraper.sum(&[SERVER, "Stranger"]), 0.0);
}

#[test]
fn the_counts_of_threads_and_connections_that_have_ended_arrive_with_no_flush() {
    let Some(scraper) = Scraper::install() else {
        return;
    };
    let runtime = || {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap()
    };
    let caller = || {
        runtime().block_on(async {
            let (_, client) = serve("tcp").await;
            for _ in 0..250 {
                client.look().await.unwrap();
            }
        });
    };
    std::thread::scope(|threads| drop([(); 4].map(|()| threads.spawn(caller))));
    let all = || scraper.0.render().matches("code=\"OK\"} 1000\n").count() == 2;
    runtime().block_on(until(all));
    assert!(scraper.sum(&["ringcall_packets_total", "\"tcp\""]) >= 2000.0);
    assert_eq!(scraper.sum(&["ringcall_connections"]), 0.0);
}

#[tokio::test]
async fn open_connections_are_counted_by_transport() {
    let Some(scraper) = Scraper::install() else {
        return;
    };
    for (scheme, label) in SCHEMES.into_iter().zip(["\"shm\"", "\"tcp\"", "\"grpc\""]) {
        let (_, client) = serve(scheme).await;
        client.look().await.unwrap();
        assert_eq!(scraper.sum(&["ringcall_connections", label]), 2.0);
        drop(client);
        until(|| scraper.sum(&["ringcall_connections", label]) == 0.0).await;
    }
}
