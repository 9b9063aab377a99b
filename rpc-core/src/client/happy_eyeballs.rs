//! Staggered attempts at the IP addresses of a host name, as in RFC 8305.
//!
//! An attempt includes the handshake, so an address that accepts and stays silent holds up the
//! next no longer than one that drops packets.

use std::net::SocketAddr;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use crate::sys::timer;
use crate::types::{Address, Code, Place, Status, unavailable};

/// The head start of each attempt over the next.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

/// Resolves `address`, and returns the first success of `dial`. Every attempt begins within `limit`.
pub(super) async fn connect<T, F: Future<Output = Result<T, Status>>>(
    address: &Address,
    limit: Duration,
    dial: impl Fn(Address) -> F,
) -> Result<T, Status> {
    let (Place::Network(place), None) = (&address.place, address.socket_addr()) else {
        return dial(address.clone()).await;
    };
    let found = tokio::net::lookup_host(place).await;
    let found = found.map_err(unavailable)?;
    let found = alternate_families(found.collect());
    let delay = ATTEMPT_DELAY.min(limit.div_f64(found.len() as f64 + 1.0));
    race(&found, delay, |ip| dial(address.resolved_to(ip))).await
}

/// Keeps the resolver's order within IPv4 and within IPv6, and takes from each in turn.
fn alternate_families(mut found: Vec<SocketAddr>) -> Vec<SocketAddr> {
    for next in 1..found.len() {
        let other_family = |ip: &SocketAddr| ip.is_ipv6() != found[next - 1].is_ipv6();
        if let Some(distance) = found[next..].iter().position(other_family) {
            found[next..=next + distance].rotate_right(1);
        }
    }
    found
}

/// Begins the next attempt after `delay`, or as soon as one fails.
async fn race<T, F: Future<Output = Result<T, Status>>>(
    targets: &[SocketAddr],
    delay: Duration,
    dial: impl Fn(SocketAddr) -> F,
) -> Result<T, Status> {
    let (mut untried, mut attempts) = (targets.iter(), FuturesUnordered::new());
    let mut failures = Vec::new();
    loop {
        if let Some(&target) = untried.next() {
            let attempt = dial(target);
            attempts.push(async move { (target, attempt.await) });
        }
        tokio::select! {
            biased;
            ended = attempts.next() => match ended {
                Some((_, Ok(connected))) => return Ok(connected),
                Some((target, Err(status))) => failures.push((target, status)),
                None => return Err(combine(&failures)),
            },
            () = timer::sleep(delay), if untried.len() > 0 => {}
        }
    }
}

/// One error for all attempts. A server that answered has the more telling code.
fn combine(failures: &[(SocketAddr, Status)]) -> Status {
    let Some((_, first)) = failures.first() else {
        return Status::unavailable("the name has no IP address");
    };
    if (failures.iter()).all(|(_, status)| status.message() == first.message()) {
        return first.clone();
    }
    let mut codes = failures.iter().map(|(_, status)| status.code());
    let code = codes.find(|code| *code != Code::Unavailable);
    let reasons = (failures.iter()).map(|(ip, status)| format!("at {ip}, {}", status.message()));
    let reasons = reasons.collect::<Vec<_>>().join("; ");
    Status::new(code.unwrap_or(Code::Unavailable), reasons)
        .with_source_of(failures.iter().map(|(_, status)| status))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse<const N: usize>(addresses: [&str; N]) -> Vec<SocketAddr> {
        addresses.map(|address| address.parse().unwrap()).into()
    }

    #[test]
    fn the_families_take_turns_in_the_resolvers_order() {
        let [a, b, c, x, y] = [
            "[::1]:1",
            "[::1]:2",
            "[::1]:3",
            "127.0.0.1:4",
            "127.0.0.1:5",
        ];
        let ordered = alternate_families(parse([a, b, c, x, y]));
        assert_eq!(ordered, parse([a, x, b, y, c]));
    }

    #[tokio::test]
    async fn silent_addresses_give_way_to_a_later_one() {
        let targets = parse(["127.0.0.1:1", "127.0.0.1:2", "127.0.0.1:3"]);
        let dial = async |target: SocketAddr| match target.port() {
            3 => Ok(3),
            _ => std::future::pending().await,
        };
        let winner = race(&targets, Duration::from_millis(1), dial).await;
        assert_eq!(winner.unwrap(), 3);
    }

    #[tokio::test]
    async fn a_failure_starts_the_next_attempt_at_once_and_is_reported() {
        let targets = parse(["127.0.0.1:1", "127.0.0.1:2"]);
        let dial = async |target: SocketAddr| match target.port() {
            1 => Err::<(), _>(Status::unavailable("refused")),
            _ => Err(Status::resource_exhausted("full")),
        };
        let error = race(&targets, Duration::MAX, dial).await.unwrap_err();
        assert_eq!(error.code(), Code::ResourceExhausted);
        assert_eq!(
            error.message(),
            "at 127.0.0.1:1, refused; at 127.0.0.1:2, full"
        );
    }
}
