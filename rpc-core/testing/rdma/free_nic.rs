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
use std::{io, ptr, slice};

use futures_util::task::AtomicWaker;
use spin::mutex::SpinMutex;
use tokio::runtime::Handle;

use super::RdmaOptions;
use super::data_path::{
    Agreement, Attributes, Capabilities, Device, Granted, Job, Keys, Memlock, Nic, Opcode,
    RdmaLink, Reads, Receive, Rights, Sge, Shape, WorkCompletion, WorkRequest,
};
use crate::connection::Settings;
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
        let device = Device::new(FreeNic::new(&self.0[side], &self.0[1 - side]))?;
        let (options, runtime) = (RdmaOptions::new(), Handle::current());
        let handle = device.admit(&options, Capabilities::default(), Some(&runtime))?;
        let mut link = RdmaLink::new(handle, &())?;
        let [peer_depth, credits] = link.credits();
        let agreement = Agreement {
            peer_depth,
            credits,
            ..Agreement::default()
        };
        link.start(agreement, Box::new(()));
        device.nic.queues.lock().is_connected = true;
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
        let mut queues = FreeNic::new(&model.0[0], &model.0[0]).queues;
        queues.lock().is_connected = true;
        let mut memory = [0; 128];
        let memory = Sge::new(memory.as_mut_ptr(), 128, 0);
        let (data, buffer) = (memory.part(0, 64), memory.part(64, 64));
        let send = WorkRequest {
            signalled: false,
            ..WorkRequest::signalled(0, data, Opcode::Send(Sge::NONE))
        };
        for _ in 0..2 * u64::from(calls) {
            // SAFETY: nothing else touches the memory, and each poll completes both requests.
            unsafe {
                FreeNic::post_shared(&queues, &[Receive { id: 0, buffer }]);
                _ = FreeNic::post(&mut queues, &[send]);
            }
            _ = FreeNic::poll(&queues, |completion| _ = std::hint::black_box(completion));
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

/// It has one queue of each kind.
struct FreeNic {
    attributes: Attributes,
    memlock: Arc<Memlock>,
    queues: Shared,
}

/// The lock stands for a driver's own.
type Shared = Arc<SpinMutex<Queues>>;

struct Queues {
    own: Arc<Port>,
    peer: Arc<Port>,
    /// Until then the peer's packets wait, as no queue pair is there to take them.
    is_connected: bool,
    unsent: Vec<WorkRequest>,
    receives: VecDeque<Receive>,
    completions: Vec<WorkCompletion>,
    /// When this side's clock last started.
    resumed: Instant,
}

impl FreeNic {
    fn new(own: &Arc<Port>, peer: &Arc<Port>) -> Self {
        Self {
            attributes: Attributes {
                name: "model".into(),
                numa_node: None,
                is_iwarp: false,
                max_depth: u32::MAX,
                max_completions: u32::MAX,
                max_shared_receives: u32::MAX,
                reads: Reads::default(),
                has_global_atomics: false,
            },
            // With nothing for pools, all bytes travel in frames.
            memlock: Memlock::new(|| Some(0)),
            queues: Arc::new(SpinMutex::new(Queues {
                own: own.clone(),
                peer: peer.clone(),
                is_connected: false,
                unsent: Vec::new(),
                receives: VecDeque::new(),
                completions: Vec::new(),
                resumed: Instant::now(),
            })),
        }
    }
}

fn completion(id: u64, len: u32) -> WorkCompletion {
    WorkCompletion {
        id,
        queue_pair: 0,
        status: 0,
        detail: len,
    }
}

impl Queues {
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
        if self.is_connected && self.own.has_mail.load(SeqCst) {
            self.deliver();
        }
        self.resumed = Instant::now();
    }

    #[inline(never)]
    fn transmit(&mut self) {
        let mut mail = lock(&self.peer.mail);
        for work in self.unsent.drain(..) {
            let data = work.local;
            // SAFETY: the send has not completed, so its memory is valid and is not being written.
            (mail.0).extend(unsafe { slice::from_raw_parts(data.start, data.len as usize) });
            mail.1.push(data.len);
            (self.completions).extend(work.signalled.then(|| completion(work.id, 0)));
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
            self.completions.push(completion(id, len));
        }
        bytes.clear();
    }
}

// SAFETY: only calls on the NIC itself touch memory, and no peer reaches any.
unsafe impl Nic for FreeNic {
    type Endpoint = ();
    type Domain = ();
    type Region = ();
    type CompletionQueue = Shared;
    type SharedQueue = Shared;
    type QueuePair = Shared;

    fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    fn memlock(&self) -> &Arc<Memlock> {
        &self.memlock
    }

    fn defer(&self, delay: Duration, job: Job) {
        std::thread::spawn(move || {
            std::thread::sleep(delay);
            job();
        });
    }

    fn create_domain(&self) -> io::Result<()> {
        Ok(())
    }

    unsafe fn register(&self, (): &(), _: *mut [u8], _: Rights) -> io::Result<((), Keys)> {
        let (local, remote) = (0, 0);
        Ok(((), Keys { local, remote }))
    }

    fn create_completion_queue(&self, _: u32) -> io::Result<Shared> {
        Ok(self.queues.clone())
    }

    fn create_shared_queue(&self, (): &(), _: u32) -> io::Result<Shared> {
        Ok(self.queues.clone())
    }

    fn create_queue_pair(
        &self,
        (): &(),
        (): &(),
        _: &Shared,
        _: Option<&Shared>,
        Shape { inline, .. }: Shape,
    ) -> io::Result<(Shared, Granted)> {
        Ok((self.queues.clone(), Granted { number: 0, inline }))
    }

    fn disconnect(queues: &mut Shared) {
        queues.lock().unsent.clear();
    }

    #[inline]
    unsafe fn post(queues: &mut Shared, work: &[WorkRequest]) -> io::Result<()> {
        let mut queues = queues.lock();
        queues.unsent.extend_from_slice(work);
        // A side that sleeps does not poll.
        if queues.own.armed.0.load(Relaxed) {
            queues.transmit();
            queues.own.notify();
        }
        Ok(())
    }

    unsafe fn post_receives(_: &mut Shared, _: &[Receive]) -> io::Result<()> {
        Ok(())
    }

    unsafe fn post_shared(queues: &Shared, receives: &[Receive]) -> usize {
        queues.lock().receives.extend(receives);
        receives.len()
    }

    #[inline]
    fn poll(queues: &Shared, each: impl FnMut(WorkCompletion)) -> io::Result<bool> {
        let mut queues = queues.lock();
        queues.exchange();
        queues.completions.drain(..).for_each(each);
        Ok(true)
    }

    fn arm(queues: &Shared) -> io::Result<()> {
        queues.lock().own.armed.0.store(true, SeqCst);
        Ok(())
    }

    fn poll_event(queues: &Shared, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let port = queues.lock().own.clone();
        port.waker.0.register(cx.waker());
        match port.fired.0.swap(false, SeqCst) {
            true => Poll::Ready(Ok(())),
            false => Poll::Pending,
        }
    }

    fn explain(_: WorkCompletion) -> Status {
        unreachable!("nothing fails on this NIC")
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
        tokio::spawn(async move {
            // The first call is sent before this side exists.
            while !model.0[1].has_mail.load(SeqCst) {
                tokio::task::yield_now().await;
            }
            model.serve(server).await
        });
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
