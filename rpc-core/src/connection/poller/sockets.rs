//! One `epoll` for the sockets that a poller looks at, so that a sweep is one system call.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Weak;

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use socket2::Socket;

#[derive(Default)]
pub(super) struct Sockets {
    /// Open only while it has sockets.
    epoll: Option<OwnedFd>,
    count: usize,
}

impl Sockets {
    /// Says whether that worked. If not, the socket is read in every sweep.
    pub(super) fn add(&mut self, socket: &Weak<Socket>, token: usize) -> bool {
        let epoll = self.epoll.take();
        self.epoll = epoll.or_else(|| epoll::create(CreateFlags::CLOEXEC).ok());
        let data = EventData::new_u64(token as u64);
        let both = self.epoll.as_ref().zip(socket.upgrade());
        let added = both.is_some_and(|(to, it)| epoll::add(to, it, data, EventFlags::IN).is_ok());
        self.count += usize::from(added);
        self.epoll.take_if(|_| self.count == 0);
        added
    }

    pub(super) fn remove(&mut self, socket: &Weak<Socket>) {
        // A socket that has closed is gone from the set already.
        if let Some((epoll, socket)) = self.epoll.as_ref().zip(socket.upgrade()) {
            let _ = epoll::delete(epoll, socket);
        }
        self.count -= 1;
        self.epoll.take_if(|_| self.count == 0);
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Passes on the token of each socket that can be read.
    pub(super) fn poll(&self, mut readable: impl FnMut(usize)) {
        let mut events = [MaybeUninit::uninit(); 64];
        if let Some(epoll) = &self.epoll
            && let Ok((events, _)) = epoll::wait(epoll, &mut events, Some(&Timespec::default()))
        {
            (events.iter()).for_each(|event| readable({ event.data }.u64() as usize));
        }
    }
}
