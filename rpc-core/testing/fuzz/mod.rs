//! The bodies of the fuzz targets in `fuzz/`. Each plays a peer that sends whatever its input says,
//! panics if that does harm, and returns how many things got through.

mod frames;
mod hello;
mod regions;
mod ring;
mod views;

use std::sync::LazyLock;
use std::task::{Context, Poll};

use bytes::Bytes;
pub use frames::frames;
pub use hello::hello;
pub use ring::ring;
use tokio::runtime::{Builder, Runtime};
pub use views::views;

use super::{Link, LinkEvent};
use crate::protocol::{Lend, MIN_FRAME, Ticket, Wire};
use crate::types::{Counters, Status};

const MAX_MESSAGE: usize = 3 << 20;

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_current_thread().enable_io().build().unwrap());

fn zeros(len: usize) -> Bytes {
    static ZEROS: LazyLock<Bytes> = LazyLock::new(|| vec![0; MAX_MESSAGE].into());
    ZEROS.slice(..len)
}

/// The fuzzer's bytes, followed by as many zeros as are asked for.
struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn next(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    fn byte(&mut self) -> u8 {
        self.next().unwrap_or(0)
    }

    /// Up to 255 bytes, after their count.
    fn bytes(&mut self) -> &'a [u8] {
        let len = usize::from(self.byte()).min(self.0.len());
        self.0.split_off(..len).unwrap()
    }

    /// A number of any magnitude.
    fn number(&mut self) -> u64 {
        i64::from(self.byte() as i8).rotate_left(self.byte().into()) as u64
    }

    fn size(&mut self, most: usize) -> usize {
        self.number().min(most as u64) as usize
    }
}

/// A link whose peer is the input. It has room for a few frames between flushes.
#[derive(Default)]
struct Puppet {
    appended: usize,
    offers: u64,
    packet: Option<Vec<u8>>,
    current: Vec<u8>,
    fetching: Vec<(u64, usize)>,
}

impl Wire for Puppet {
    fn max_frame(&self) -> usize {
        MIN_FRAME
    }

    fn append(&mut self, header: &[u8], body: &[u8]) -> bool {
        assert!(header.len() + body.len() <= MIN_FRAME);
        self.appended += 1;
        self.appended <= 4
    }

    fn lend_threshold(&self) -> usize {
        2048
    }

    fn lend(&mut self, _: &Bytes) -> Lend {
        self.offers += 1;
        match self.offers % 4 {
            2 => Lend::Later,
            3 => Lend::Refused,
            _ => Lend::Lent([self.offers, 0, 0]),
        }
    }
}

impl Link for Puppet {
    fn flush(&mut self) -> Result<(), Status> {
        self.appended = 0;
        Ok(())
    }

    fn receive(&mut self) -> Result<LinkEvent<'_>, Status> {
        Ok(self.packet.take().map_or(LinkEvent::Idle, |packet| {
            self.current = packet;
            LinkEvent::Packet(&self.current)
        }))
    }

    fn arm(&mut self) -> Result<(), Status> {
        Ok(())
    }

    fn poll_wake(&mut self, _: &mut Context<'_>) -> Poll<()> {
        Poll::Pending
    }

    fn fetch(&mut self, _: Ticket, len: usize, token: Option<u64>) -> Result<(), Status> {
        self.fetching.extend(token.map(|token| (token, len)));
        Ok(())
    }

    fn counters(&self) -> Counters {
        Counters::default()
    }
}

#[cfg(test)]
mod tests {
    /// Runs the inputs kept in `fuzz/inputs`: findings, and seeds that a target must get through.
    fn replay(name: &str, target: fn(&[u8]) -> usize) {
        let folder = format!("{}/../fuzz/inputs/{name}", env!("CARGO_MANIFEST_DIR"));
        for file in std::fs::read_dir(folder).unwrap() {
            let file = file.unwrap();
            println!("replaying {}", file.path().display());
            let got_through = target(&std::fs::read(file.path()).unwrap());
            let is_seed = file.file_name().to_string_lossy().starts_with("seed-");
            assert!(got_through > 0 || !is_seed);
        }
    }

    #[test]
    fn kept_hellos_do_no_harm() {
        replay("hello", super::hello);
    }

    #[test]
    fn kept_frames_do_no_harm() {
        replay("frames", super::frames);
    }

    #[test]
    fn kept_ring_records_do_no_harm() {
        replay("ring", super::ring);
    }

    #[test]
    fn kept_messages_are_viewed_as_prost_reads_them() {
        replay("views", super::views);
    }
}
