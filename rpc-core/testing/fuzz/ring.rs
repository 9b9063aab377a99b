//! A shared-memory link whose peer sends records and loans, and scribbles on their segment.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::unix::fs::FileExt;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use tokio::io::Interest;
use tokio::net::UnixStream;

use super::{Input, MAX_MESSAGE, RUNTIME, zeros};
use crate::protocol::Lend;
use crate::transport::{Link, LinkEvent, Options, shm};
use crate::types::Status;

/// The first byte chooses the side. The rest is steps of the peer and of this side.
pub fn ring(input: &[u8]) -> usize {
    let mut input = Input(input);
    let (mut links, segment) = RUNTIME.block_on(async {
        let (near, far) = UnixStream::pair().unwrap();
        let server = shm::share(near, Options::default()).await.unwrap();
        let segment = far.async_io(Interest::READABLE, || peek_file(&far)).await;
        let client = shm::attach(far, Options::default()).await.unwrap();
        ([client, server], segment.unwrap())
    });
    links.rotate_left(usize::from(input.byte() & 1));
    let mut pair = Pair {
        links,
        segment,
        fetching: HashMap::new(),
        tokens: 0,
        events: 0,
    };
    while let Some(step) = input.next()
        && pair.step(step, &mut input).is_ok()
    {}
    pair.events
}

/// A copy of the descriptor that waits on `socket`.
fn peek_file(socket: &UnixStream) -> io::Result<File> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::PEEK | RecvFlags::CMSG_CLOEXEC;
    rustix::net::recvmsg(
        socket,
        &mut [IoSliceMut::new(&mut [0])],
        &mut control,
        flags,
    )?;
    match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(mut fds)) => Ok(fds.next().unwrap().into()),
        _ => panic!("the segment does not come first"),
    }
}

struct Pair {
    /// Each is the other's peer, and neither may come to harm.
    links: [Box<dyn Link>; 2],
    segment: File,
    /// The length that was asked for under each token.
    fetching: HashMap<u64, usize>,
    tokens: u64,
    events: usize,
}

impl Pair {
    fn step(&mut self, step: u8, input: &mut Input<'_>) -> Result<(), Status> {
        let [a, b] = &mut self.links;
        let (link, other) = if step & 8 == 0 { (a, b) } else { (b, a) };
        match step % 8 {
            0 => _ = link.append(&[1], input.bytes()),
            1 => _ = link.append(&[1], &zeros(input.size(link.max_frame() - 1))),
            2 => link.flush()?,
            3 => link.arm()?,
            4 => {
                let [page, line, byte] = [(); 3].map(|()| u64::from(input.byte() % 64));
                // The segment is sealed against writes past its end.
                let _ = self
                    .segment
                    .write_at(input.bytes(), page << 12 | line << 6 | byte);
            }
            5 => {
                let len = input
                    .size(256 << 10)
                    .max(link.lend_threshold().min(256 << 10));
                let mut answer = link.lend(&zeros(len));
                if matches!(answer, Lend::Later) {
                    // A new slab is lent from once the other side has answered its offer.
                    other.refresh();
                    if let LinkEvent::Fetched(token, _) = other.receive()? {
                        self.fetching.remove(&token);
                    }
                    answer = link.lend(&zeros(len));
                }
                let ticket = match answer {
                    Lend::Lent(ticket) => ticket,
                    Lend::Refused | Lend::Later => [0; 3],
                };
                let ticket = ticket.map(|word| word ^ input.number());
                let len = (len ^ input.number() as usize).clamp(1, MAX_MESSAGE);
                self.tokens += 1;
                self.fetching.insert(self.tokens, len);
                link.flush()?;
                other.fetch(ticket, len, (step & 16 == 0).then_some(self.tokens))?;
            }
            _ => {
                let most = link.max_frame();
                match link.receive()? {
                    LinkEvent::Packet(packet) => assert!(packet.len() <= most),
                    LinkEvent::Fetched(token, buffer) => {
                        assert_eq!(self.fetching.remove(&token), Some(buffer.len()));
                        // A buffer that is not all mapped faults here.
                        std::hint::black_box((buffer[0], buffer[buffer.len() - 1]));
                    }
                    _ => return Ok(()),
                }
                self.events += 1;
            }
        }
        Ok(())
    }
}
