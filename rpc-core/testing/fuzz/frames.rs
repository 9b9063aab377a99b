//! Either side of the protocol with calls open, fed packets directly or through TCP's records.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::regions::Regions;
use super::{Input, MAX_MESSAGE, Puppet, RUNTIME, zeros};
use crate::memory::Payload;
use crate::memory::budget::{Budget, MAX_DEPTH};
use crate::protocol::{Key, Limits, Protocol, Served, Side, StreamItem, Unpacker, Urgency};
use crate::transport::handshake::Stream;
use crate::transport::{Link, LinkEvent, tcp};
use crate::types::deadline::TimeLeft;
use crate::types::{MetadataMap, Method, Shape, Status};

const LIMITS: Limits = Limits {
    message: MAX_MESSAGE,
    metadata: 4096,
    calls: 4,
    buffered: 2 * MAX_MESSAGE,
};

static METHODS: [Method; 8] = [
    Method::new("fuzz", "a", Shape::new(false, false), "raw"),
    Method::new("fuzz", "b", Shape::new(true, false), "raw"),
    Method::new("fuzz", "c", Shape::new(false, true), "raw"),
    Method::new("fuzz", "d", Shape::new(true, true), "raw"),
    Method::new("fuzz", "e", Shape::Unary, "raw").ordered(),
    Method::new("fuzz", "f", Shape::Unary, "raw").one_way(),
    Method::new("fuzz", "g", Shape::Unary, "raw")
        .ordered()
        .one_way(),
    Method::new("other", "h", Shape::Unary, "raw").ordered(),
];

/// The first byte chooses the side and the link. The rest is steps of the peer and of this side.
pub fn frames(input: &[u8]) -> usize {
    let mut input = Input(input);
    let mode = input.byte();
    let side = [Side::Client, Side::Server][usize::from(mode & 1)];
    if mode & 6 != 6 {
        let mut link = Puppet::default();
        return run(side, input, |step, input, victim| {
            match step {
                0..6 => link.packet = Some(frame(input)),
                6 => link.packet = Some(input.bytes().into()),
                7 if !link.fetching.is_empty() => {
                    let which = usize::from(input.byte()) % link.fetching.len();
                    let (token, len) = link.fetching.remove(which);
                    victim.protocol.fetched(token, zeros(len));
                }
                _ => victim.act(step, input, &mut link),
            }
            victim.receive(&mut link)
        });
    }
    let (mut peer, mut link) = connected();
    run(side, input, move |step, input, victim| {
        let bytes = match step {
            0..5 => {
                let frame = frame(input);
                [&(frame.len() as u32).to_le_bytes()[..], &frame].concat()
            }
            5 => {
                let head = [input.number() as u32 | 1 << 31, input.byte().into()];
                head.map(u32::to_le_bytes).concat()
            }
            6 => input.bytes().into(),
            7 => vec![0; input.size(20_000)],
            _ => {
                victim.act(step, input, &mut *link);
                return Ok(());
            }
        };
        // What a full socket drops is only more damage.
        let _ = peer.write(&bytes);
        victim.receive(&mut *link)
    })
}

/// A TCP link, and the other end of its socket.
fn connected() -> (TcpStream, Box<dyn Link>) {
    let _runtime = RUNTIME.enter();
    let port = TcpListener::bind("127.0.0.1:0").unwrap();
    let peer = TcpStream::connect(port.local_addr().unwrap()).unwrap();
    let (own, _) = port.accept().unwrap();
    for socket in [&peer, &own].map(socket2::SockRef::from) {
        socket.set_nonblocking(true).unwrap();
        socket.set_tcp_nodelay(true).unwrap();
        // Closed sockets would otherwise use up the ports.
        socket.set_linger(Some(Duration::ZERO)).unwrap();
    }
    let own = tokio::net::TcpStream::from_std(own).unwrap();
    (peer, tcp::link(Stream::Plain(own)).unwrap())
}

/// A frame whose length is right, whatever else is wrong with it.
fn frame(input: &mut Input<'_>) -> Vec<u8> {
    let [kind, flags, ids, form] = [(); 4].map(|()| input.byte());
    let mut number = || input.number().to_le_bytes();
    let body = match form % 5 {
        0 => number().into(),
        1 => [number(), number(), [0; 8], [0; 8]].concat(),
        2 => input.bytes().into(),
        3 => vec![0; input.size(8192)],
        _ => [input.bytes(), &[0; 64]].concat()[..usize::from(form / 5)].into(),
    };
    let start = [kind, flags, ids >> 4, 0, ids & 7, 0, 0, 0];
    [&start[..], &(body.len() as u32).to_le_bytes(), &body].concat()
}

/// Takes steps until the input ends or the connection does, and checks that nothing is left.
fn run(
    side: Side,
    mut input: Input<'_>,
    mut take_step: impl FnMut(u8, &mut Input<'_>, &mut Victim) -> Result<(), Status>,
) -> usize {
    let budget = Budget::new(LIMITS.buffered, LIMITS.message);
    let mut victim = Victim {
        protocol: Protocol::new(side, LIMITS, budget.account(LIMITS.buffered)),
        calls: Vec::new(),
        shapes: Vec::new(),
        regions: Regions::default(),
        now: Instant::now(),
        taken: 0,
    };
    let link = &mut Puppet::default();
    while let Some(step) = input.next() {
        if let Err(reason) = take_step(step % 16, &mut input, &mut victim) {
            victim.protocol.send_close(link, &reason);
            break;
        }
    }
    // Closing drops the link, and with it the buffers that it was lent.
    drop(take_step);
    victim.protocol.close(&Status::unavailable("closed"));
    loop {
        while let Some(call) = victim.calls.pop() {
            victim.finish(call, link);
        }
        // One-way calls that have arrived still run.
        victim.accept(link);
        if victim.calls.is_empty() {
            break;
        }
    }
    victim.regions.finish(&mut victim.protocol);
    assert_eq!(victim.protocol.calls(), 0);
    assert_eq!(budget.used(), 0);
    victim.taken
}

#[derive(Clone, Copy)]
struct Call {
    key: Key,
    shape: Shape,
    /// This side has a stream that it has not ended.
    sending: bool,
}

/// The side under test, which uses the protocol as a connection and its callers do.
struct Victim {
    protocol: Protocol,
    calls: Vec<Call>,
    shapes: Vec<Shape>,
    regions: Regions,
    now: Instant,
    taken: usize,
}

impl Victim {
    fn receive(&mut self, link: &mut dyn Link) -> Result<(), Status> {
        link.refresh();
        loop {
            match link.receive()? {
                LinkEvent::Idle => return Ok(()),
                LinkEvent::Packet(packet) => _ = self.protocol.receive(packet, || self.now)?,
                LinkEvent::Fetched(token, buffer) => self.protocol.fetched(token, buffer),
                _ => {}
            }
            while let Some((ticket, len, token)) = self.protocol.next_loan() {
                link.fetch(ticket, len, token)?;
            }
        }
    }

    fn act(&mut self, step: u8, input: &mut Input<'_>, link: &mut dyn Link) {
        let choice = input.byte();
        let which = usize::from(choice).checked_rem(self.calls.len());
        let is_client = self.protocol.side() == Side::Client;
        match (step, which) {
            (8, _) if is_client => self.open(choice, input, link),
            (8, _) => self.accept(link),
            (9, _) => {
                self.protocol.transmit(link, || self.now);
                // The next receive finds a broken link too.
                let _ = link.flush();
                self.protocol.serve_waiting();
            }
            (10, _) => {
                self.now += Duration::from_millis(choice.into());
                self.protocol.expire(self.now);
                self.protocol.tidy();
            }
            (11, Some(which)) => self.take(which),
            (12, Some(which)) if self.calls[which].sending => {
                let item = match zeros(input.size(MAX_MESSAGE)) {
                    empties if (2..=32).contains(&empties.len()) => {
                        StreamItem::Batch(empties.into())
                    }
                    message => StreamItem::Message(message.into()),
                };
                self.protocol.takes_more(self.calls[which].key);
                let _ = self.protocol.send(link, self.calls[which].key, item);
            }
            (13, Some(which)) if is_client && self.calls[which].sending => {
                self.calls[which].sending = false;
                self.protocol.end(link, self.calls[which].key, None);
            }
            (14, Some(which)) => {
                let call = self.calls.swap_remove(which);
                self.finish(call, link);
            }
            (15, _) if choice > 0 => self.regions.act(choice, input, &mut self.protocol),
            (15, _) if !is_client => self.protocol.go_away(),
            _ => {}
        }
    }

    fn open(&mut self, choice: u8, input: &mut Input<'_>, link: &mut dyn Link) {
        let method = &METHODS[usize::from(choice & 3 | choice >> 3 & 4)];
        let (shape, left) = (method.shape(), Duration::from_millis(100));
        let sending = shape.streams_requests();
        let message = (!sending).then(|| zeros(input.size(MAX_MESSAGE)).into());
        let deadline = self.now + left;
        let urgency = Urgency {
            time_left: (choice & 4 != 0).then_some(TimeLeft { deadline, left }),
            depth: choice >> 6,
        };
        let mut metadata = MetadataMap::new();
        if choice & 8 != 0 {
            metadata.insert("token", (choice >> 4).to_string().parse().unwrap());
        }
        if !self.protocol.is_draining() {
            let key = self
                .protocol
                .open(link, method, &metadata, message.as_ref(), urgency);
            let key = key.unwrap();
            self.calls.push(Call {
                key,
                shape,
                sending,
            });
        }
    }

    fn accept(&mut self, link: &mut dyn Link) {
        self.protocol.resolve(|binding| {
            self.shapes.push(binding.shape());
            let (replies, is_ordered) = (Arc::default(), binding.name == "c");
            Some(Served {
                replies,
                is_ordered,
            })
        });
        let Some((call, (_, message))) = self.protocol.next_accepted(true, || self.now) else {
            return;
        };
        let (key, shape) = (call.key, self.shapes[call.method]);
        assert_eq!(message.is_none(), shape.streams_requests());
        self.count(message);
        let sending = shape.streams_replies();
        if sending {
            let _ = self.protocol.send_headers(link, key, &MetadataMap::new());
        }
        self.calls.push(Call {
            key,
            shape,
            sending,
        });
        assert!(
            self.calls.len() <= LIMITS.calls + usize::from(MAX_DEPTH),
            "more handlers than were agreed"
        );
    }

    fn take(&mut self, which: usize) {
        let Call { key, shape, .. } = self.calls[which];
        let protocol = &mut self.protocol;
        let message = match protocol.side() {
            Side::Client if shape.streams_replies() => {
                protocol.take_headers(key);
                protocol.take_message(key).flatten().map(unpack)
            }
            Side::Client => protocol.take_reply(key).map(|reply| {
                self.calls.swap_remove(which);
                reply.map(|(_, message)| message)
            }),
            Side::Server if shape.streams_requests() => {
                protocol.take_message(key).flatten().map(unpack)
            }
            Side::Server => None,
        };
        self.count(message.and_then(Result::ok));
    }

    fn count(&mut self, message: Option<Payload>) {
        assert!(message.iter().all(|whole| whole.len() <= LIMITS.message));
        self.taken += usize::from(message.is_some());
    }

    fn finish(&mut self, call: Call, link: &mut dyn Link) {
        match self.protocol.side() {
            Side::Client => self.protocol.release(call.key),
            Side::Server if call.sending => self.protocol.end(link, call.key, None),
            Side::Server => {
                let metadata = MetadataMap::new();
                self.protocol
                    .reply(link, call.key, &metadata, zeros(8).into());
            }
        }
    }
}

/// Reads all the messages of an item, and gives the last.
fn unpack(item: Result<StreamItem, Status>) -> Result<Payload, Status> {
    let mut unpacker = Unpacker::default();
    let first = unpacker.open(item?);
    Ok(unpacker.last().unwrap_or(first))
}
