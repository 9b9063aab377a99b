//! Passes the protocol's regions to the link's one-sided interface.

use std::sync::Arc;
use std::task::{Poll, Waker};

use crate::connection::State;
use crate::memory::{Access, Exposed};
use crate::protocol::{Action, Command, Key, violation};
use crate::types::Status;

impl State {
    /// Whether the peer maps the regions that it gets.
    pub(super) fn is_mapped_by_peer(&mut self) -> bool {
        self.link.one_sided().is_some_and(|link| link.needs_file())
    }

    pub(crate) fn expose(
        &mut self,
        handle: u64,
        memory: &Arc<Exposed>,
        access: Access,
    ) -> Result<u16, Status> {
        self.check_open()?;
        let link = self.link.one_sided();
        let number = self.protocol.expose(handle, memory, access, link)?;
        // From now on the peer may speak first, so a caller can no longer have the link to itself.
        self.wake_driver();
        Ok(number)
    }

    pub(crate) fn revoke(&mut self, number: u16) {
        self.protocol.revoke(number);
        self.commit();
    }

    /// Takes a region's oldest notification, and lets its writer know that there is room.
    pub(crate) fn poll_notice(
        &mut self,
        number: u16,
        waker: &Waker,
    ) -> Poll<Option<Result<u16, Status>>> {
        let notice = self.protocol.poll_notice(number, waker);
        if self.protocol.has_control() {
            self.commit();
        }
        notice
    }

    /// Begins a batch, which the caller then launches.
    pub(crate) fn submit(
        &mut self,
        handle: u64,
        actions: Vec<(usize, Action)>,
    ) -> Result<Key, Status> {
        // This looks at the link after a pause, which may bring the news of a revocation.
        self.takes_calls();
        self.check_open()?;
        let key = self
            .protocol
            .submit(handle, actions)
            .map_err(Status::never_ran)?;
        if let Err(status) = self.run_commands() {
            self.close(status);
        }
        Ok(key)
    }

    #[inline]
    pub(in crate::connection) fn run_commands(&mut self) -> Result<(), Status> {
        while let Some(command) = self.protocol.next_command() {
            let link = self.link.one_sided();
            let link =
                link.ok_or_else(|| violation("a region's key on a transport that has none"))?;
            match command {
                Command::Reach {
                    handle,
                    key,
                    len,
                    writable,
                } => {
                    let reach = link.reach(key, len, writable);
                    self.protocol.reached(handle, writable, reach);
                }
                Command::Submit(work) => link.submit(work),
                Command::Unexpose(key) => link.unexpose(key),
            }
        }
        Ok(())
    }

    fn check_open(&self) -> Result<(), Status> {
        let closed = self.closed.as_ref();
        closed.map_or(Ok(()), |reason| Err(reason.clone().never_ran()))
    }
}
