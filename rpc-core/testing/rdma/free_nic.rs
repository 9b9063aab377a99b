//! A NIC that costs nothing, for measuring the framework's own time per call.
//!
//! Posting only notes the work. The next poll stops this side's clock, moves the packets, waits
//! for the answer, and starts the clock again. So no time on the wire, between cores or in the
//! peer is counted, and both sides run as they would on a device.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};
use std::{ptr, slice};

use futures_util::task::AtomicWaker;

use super::RdmaOptions;
use super::data_path::{
    Agreement, Limits, MemoryWindow, Nic, Opcode, RdmaLink, Receive, Registration, Sge,
    WorkCompletion, WorkRequest,
};
use crate::connection::Settings;
use crate::memory::{Pages, Pool, Slab};
use crate::sys::lock;
use crate::transport::{Established, Parameters};
use crate::types::{Peer, Status, Transport};
use crate::{Channel, Server};

/// The longest that a poll waits for an answer, which not every packet gets.
const MAX_WAIT: Duration = Duration::from_millis(1);

/// How long it waits before it offers its core to the peer. A system call, or a spin without
/// pauses beside the peer's hardware thread, would slow the code that is being timed.
const SPIN: Duration = Duration::from_micros(50);

/// Joins one client and one server, on two threads of this process, by NICs that cost nothing.
///
/// It is for ringcall's own benchmark, and is no part of the stable interface.
#[doc(hidden)]
#[derive(Default)]
pub struct RdmaModel([Arc<Port>; 2]);

impl RdmaModel {
    /// A model that is good for one connection.
    pub fn new() -> Self {
        Self::default()
    }

    /// Has `server` answer the model's connection until that closes. Its listener goes unused.
    pub async fn serve(&self, server: Server) -> Result<(), Status> {
        let established = self.establish(1)?;
        server.serve_only(established).await;
        Ok(())
    }

    /// The client's end of that connection.
    pub fn connect(&self) -> Result<Channel, Status> {
        Ok(Channel::over(self.establish(0)?))
    }

    /// Skips the hello, and gives both sides the default limits and no heartbeats to speak of.
    fn establish(&self, side: usize) -> Result<Established, Status> {
        let mut link = RdmaLink::new(FreeNic::new(&self.0[side], &self.0[1 - side])?)?;
        link.start(Agreement {
            peer_depth: link.nic().limits.receive_depth,
            ..Agreement::default()
        });
        let parameters = Parameters {
            keepalive_ms: 3_600_000,
            ..Settings::default().parameters
        };
        let peer = Peer::new(Transport::Rdma);
        Ok(Established::new(Box::new(link), peer, [&parameters; 2]))
    }

    /// The time so far that the two sides together have spent outside the model's waits.
    pub fn busy(&self) -> Duration {
        Duration::from_nanos(self.0.iter().map(|port| port.busy.0.load(Relaxed)).sum())
    }

    /// What [`busy`](Self::busy) counts for so many round trips with no framework at all.
    pub fn floor(calls: u32) -> Duration {
        let model = Self::new();
        // A NIC that is its own peer plays both sides.
        let mut nic = FreeNic::new(&model.0[0], &model.0[0]).expect("memory for the model");
        let (data, buffer) = (nic.memory().part(0, 64), nic.memory().part(64, 64));
        let send = WorkRequest {
            id: 0,
            signalled: false,
            operation: Opcode::Send { data, inline: true },
        };
        for _ in 0..2 * u64::from(calls) {
            // SAFETY: both SGEs are the NIC's own memory, which nothing else touches.
            let _ = unsafe {
                (nic.post_receives([Receive { id: 0, buffer }].into_iter())).and(nic.post(&[send]))
            };
            nic.poll(|completion| drop(std::hint::black_box(completion)));
        }
        model.busy()
    }
}

/// Cache lines of its own, so that no traffic between cores falls in the counted time.
#[derive(Default)]
#[repr(align(128))]
struct Apart<T>(T);

/// What a side shares with its peer.
#[derive(Default)]
struct Port {
    /// The bytes of the packets that have come, and their lengths.
    mail: Mutex<(Vec<u8>, Vec<u32>)>,
    has_mail: AtomicBool,
    armed: Apart<AtomicBool>,
    fired: Apart<AtomicBool>,
    waker: Apart<AtomicWaker>,
    busy: Apart<AtomicU64>,
}

impl Port {
    fn notify(&self) {
        if self.armed.0.load(SeqCst) && self.armed.0.swap(false, SeqCst) {
            self.fired.0.store(true, SeqCst);
            self.waker.0.wake();
        }
    }
}

struct FreeNic {
    own: Arc<Port>,
    peer: Arc<Port>,
    limits: Limits,
    pages: Pages,
    pool: Pool,
    unsent: Vec<WorkRequest>,
    receives: VecDeque<Receive>,
    completions: Vec<WorkCompletion>,
    /// When this side's clock last started.
    resumed: Instant,
}

impl FreeNic {
    fn new(own: &Arc<Port>, peer: &Arc<Port>) -> Result<Self, Status> {
        let limits = Limits {
            max_inline: 220,
            ..RdmaOptions::new().limits(u32::MAX)
        };
        let len = limits.memory().next_multiple_of(rustix::param::page_size());
        Ok(Self {
            own: own.clone(),
            peer: peer.clone(),
            limits,
            pages: Pages::private(len, None).map_err(std::io::Error::from)?,
            pool: Pool::new(0),
            unsent: Vec::new(),
            receives: VecDeque::new(),
            completions: Vec::new(),
            resumed: Instant::now(),
        })
    }

    /// Does all that a NIC and the wire would, off the clock.
    #[inline(never)]
    fn exchange(&mut self) {
        let paused = Instant::now();
        let busy = (paused - self.resumed).as_nanos() as u64;
        self.own.busy.0.fetch_add(busy, Relaxed);
        if !self.unsent.is_empty() {
            self.transmit();
            while !self.own.has_mail.load(Relaxed) {
                match paused.elapsed() {
                    waited if waited < SPIN => (0..8).for_each(|_| std::hint::spin_loop()),
                    waited if waited < MAX_WAIT => std::thread::yield_now(),
                    _ => break,
                }
            }
        }
        if self.own.has_mail.load(SeqCst) {
            self.deliver();
        }
        self.resumed = Instant::now();
    }

    #[inline(never)]
    fn transmit(&mut self) {
        let mut mail = lock(&self.peer.mail);
        for work in self.unsent.drain(..) {
            let Opcode::Send { data, .. } = work.operation else {
                unreachable!("this NIC has neither windows nor READs");
            };
            // SAFETY: the send has not completed, so its memory is valid and is not being written.
            (mail.0).extend(unsafe { slice::from_raw_parts(data.start, data.len as usize) });
            mail.1.push(data.len);
            self.completions
                .extend(work.signalled.then_some(WorkCompletion {
                    id: work.id,
                    len: 0,
                    immediate: None,
                }));
        }
        self.peer.has_mail.store(true, SeqCst);
        drop(mail);
        self.peer.notify();
    }

    fn deliver(&mut self) {
        let (bytes, lens) = &mut *lock(&self.own.mail);
        self.own.has_mail.store(false, Relaxed);
        let mut rest = &bytes[..];
        for len in lens.drain(..) {
            let packet = rest.split_off(..len as usize).expect("the lengths add up");
            let Receive { id, buffer } = self.receives.pop_front().expect("a credit was spent");
            assert!(len <= buffer.len);
            // SAFETY: a posted receive's buffer is the NIC's to write, and the packet fits.
            unsafe { ptr::copy_nonoverlapping(packet.as_ptr(), buffer.start, packet.len()) };
            let immediate = None;
            self.completions.push(WorkCompletion { id, len, immediate });
        }
        bytes.clear();
    }
}

// SAFETY: the pages are zeroed and large enough, and only calls on the NIC itself touch memory.
unsafe impl Nic for FreeNic {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn memory(&self) -> Sge {
        Sge::unregistered(self.pages.as_ptr()).part(0, self.pages.len())
    }

    fn pool(&self) -> &Pool {
        &self.pool
    }

    fn pool_capacity(&self) -> usize {
        0
    }

    fn register(&self, _: &Slab) -> Result<Registration, Status> {
        Err(Status::unimplemented("the NIC model carries only packets"))
    }

    fn create_memory_window(&mut self) -> Option<MemoryWindow> {
        None
    }

    #[inline]
    unsafe fn post(&mut self, work: &[WorkRequest]) -> Result<(), Status> {
        self.unsent.extend_from_slice(work);
        // A side that sleeps does not poll.
        if self.own.armed.0.load(Relaxed) {
            self.transmit();
            self.own.notify();
        }
        Ok(())
    }

    unsafe fn post_receives(
        &mut self,
        receives: impl Iterator<Item = Receive>,
    ) -> Result<(), Status> {
        self.receives.extend(receives);
        Ok(())
    }

    #[inline]
    fn poll(&mut self, each: impl FnMut(Result<WorkCompletion, Status>)) -> bool {
        self.exchange();
        self.completions.drain(..).map(Ok).for_each(each);
        true
    }

    fn arm(&mut self) -> Result<(), Status> {
        self.own.armed.0.store(true, SeqCst);
        Ok(())
    }

    fn poll_wake(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Status>> {
        self.own.waker.0.register(cx.waker());
        match self.own.fired.0.swap(false, SeqCst) {
            true => Poll::Ready(Ok(())),
            false => Poll::Pending,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inspect;

    #[tokio::test]
    async fn a_whole_lone_call_is_one_inline_send_and_one_doorbell() {
        let model = Arc::new(RdmaModel::new());
        let server = Server::builder().bind("127.0.0.1:0").await.unwrap();
        let channel = model.connect().unwrap();
        tokio::spawn(async move { model.serve(server).await });
        // A method's first call carries its name.
        inspect::ping(&channel).await.unwrap();

        let before = channel.counters();
        for _ in 0..100 {
            inspect::ping(&channel).await.unwrap();
        }
        let after = channel.counters();
        let spent = [
            after.packets - before.packets,
            after.inline_sends - before.inline_sends,
            after.doorbells - before.doorbells,
        ];
        assert_eq!(spent, [100; 3]);
    }
}
