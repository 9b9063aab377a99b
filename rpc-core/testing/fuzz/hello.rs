//! Either side of the hello, on a stream in memory, with transports that reach nothing.

use futures_util::FutureExt;

use super::{Input, Puppet};
use crate::connection::Settings;
use crate::transport::handshake::{client, server};
use crate::transport::{Dial, Ends, Established, Joining, Link, Offer};
use crate::types::{Peer, Status, Transport};

/// The first byte chooses the side and the transports. The rest is what the peer sends.
pub fn hello(input: &[u8]) -> usize {
    let mut input = Input(input);
    let mode = input.byte();
    let only = Transport::ALL.get(usize::from(mode >> 1 & 7)).copied();
    let socket = tokio::io::join(input.0, tokio::io::sink());
    let parameters = Settings::default().parameters;
    let end = ([127, 0, 0, 1], 1).into();
    let ends = Ends {
        local: end,
        remote: end,
    };
    let moves = |transport| transport != Transport::Tcp;
    let agreed = if mode & 1 == 0 {
        let dial = || Dial {
            request: Vec::new(),
            join: Box::new(|reply| join(&reply)),
        };
        client::negotiate(socket, Some(ends), only, &parameters, None, |to| {
            Ok(moves(to).then(dial))
        })
        .now_or_never()
    } else {
        let offer = |to, request: &[u8]| {
            let (reply, join) = (Vec::new(), join(request));
            Ok(moves(to).then_some(Offer { reply, join }))
        };
        server::negotiate(socket, Some(ends), only, &parameters, &str::is_empty, offer)
            .now_or_never()
    };
    let Ok(agreed) = agreed.expect("the hello waits for a peer that has closed") else {
        return 0;
    };
    let mut reasons = agreed.passed_over.iter();
    assert!(reasons.all(|(_, reason)| !reason.contains(char::is_control)));
    let link = agreed.link.unwrap_or_else(|| Box::new(Puppet::default()));
    let limits = Established::new(
        link,
        Peer::new(Transport::Tcp),
        [&parameters, &agreed.theirs],
    )
    .limits;
    assert!(
        limits.message as u64 <= parameters.message
            && limits.metadata as u64 <= parameters.metadata
    );
    assert!((1..=parameters.calls).contains(&(limits.calls as u64)));
    1
}

/// Succeeds or fails as the peer's bytes say.
fn join(bytes: &[u8]) -> Joining {
    Box::pin(std::future::ready(match bytes.len() % 2 {
        0 => Ok(Box::new(Puppet::default()) as Box<dyn Link>),
        _ => Err(Status::unavailable("it did not connect")),
    }))
}
