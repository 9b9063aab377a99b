//! The side that acts on a region.
//!
//! A batch of actions has a place in the call table, though no number on the wire, so that it is
//! waited for, flushed and failed as a call is.
//!
//! A region's actions start in order. Frames keep that order, and so does the link, but nothing
//! orders one against the other. So an action waits for those before it that took the other path.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::framer::Framer;
use super::{Announcement, Command, MAX_NOTICES, MAX_REGIONS, Mapping, PIECE, TAKEN, check};
use crate::memory::Access;
use crate::protocol::call::State;
use crate::protocol::frame::{Frame, Kind, violation};
use crate::protocol::{Action, Completion, Key, Protocol, Reach, RemoteKey, Work};
use crate::types::Status;

struct Remote {
    number: u16,
    len: usize,
    access: Access,
    key: RemoteKey,
    key_access: Access,
    /// Actions that have not started, and the path that each is to take.
    waiting: VecDeque<(Path, Work)>,
    /// Actions that have started and not ended, and the path that they all took.
    running: usize,
    path: Path,
    /// Notifications that have been sent, and not reported as taken.
    notices: usize,
    revoked: bool,
    mapping: Option<Arc<Mapping>>,
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.mapping.iter().for_each(|mapping| mapping.close());
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Path {
    Frames,
    Link,
}

impl Remote {
    /// Takes the oldest waiting action, if it may start now.
    fn start_next(&mut self) -> Option<(Path, Work)> {
        let (path, work) = self.waiting.front()?;
        let notifies = work.action.notifies();
        // Nobody takes the notifications of a revoked region, and nobody misses them.
        let full = notifies && self.notices >= MAX_NOTICES && !self.revoked;
        if full || (self.running > 0 && *path != self.path) {
            return None;
        }
        self.path = *path;
        self.running += 1;
        self.notices += usize::from(notifies);
        self.waiting.pop_front()
    }
}

/// The completions of a batch so far.
pub(in crate::protocol) struct RegionBatch {
    completions: Vec<Completion>,
    left: usize,
}

/// Where the completion of an action belongs.
struct Pending {
    handle: u64,
    batch: Key,
    place: usize,
}

#[derive(Default)]
pub(super) struct User {
    /// By handle.
    remotes: BTreeMap<u64, Remote>,
    handles: BTreeMap<u16, u64>,
    /// By token.
    pending: BTreeMap<u64, Pending>,
    pub(super) framer: Framer,
}

impl Protocol {
    pub(super) fn on_expose(&mut self, frame: &Frame<'_>) -> Result<(), Status> {
        let announcement: Announcement = frame.fixed()?;
        let (user, handle) = (&mut self.regions.user, announcement.handle.get());
        let number = frame.header.call.get() as u16;
        let remote = Remote {
            number,
            len: usize::try_from(announcement.len.get()).unwrap_or(usize::MAX),
            access: Access(announcement.access),
            key: announcement.key.map(u64::from),
            key_access: Access(announcement.key_access),
            waiting: VecDeque::new(),
            running: 0,
            path: Path::Frames,
            notices: 0,
            revoked: false,
            mapping: None,
        };
        let reach = (remote.key_access != Access::NONE).then_some(Command::Reach {
            handle,
            key: remote.key,
            len: remote.len,
            writable: remote.access != Access::READ,
        });
        if frame.header.call.get() as usize >= MAX_REGIONS
            || user.handles.insert(number, handle).is_some()
            || user.remotes.insert(handle, remote).is_some()
        {
            return Err(violation("too many regions, or one twice"));
        }
        self.regions.commands.extend(reach);
        Ok(())
    }

    /// Takes the link's answer to [`Command::Reach`].
    pub(crate) fn reached(&mut self, handle: u64, writable: bool, reach: Reach) {
        let Some(remote) = self.regions.user.remotes.get_mut(&handle) else {
            return;
        };
        if !matches!(reach, Reach::ByKey) {
            remote.key_access = Access::NONE;
        }
        if let Reach::Mapped(pages) = reach {
            // The peer may have used the handle again since the command was made.
            let access = if writable {
                remote.access
            } else {
                Access::READ
            };
            remote.mapping = Mapping::new(pages, access, self.limits.message).map(Arc::new);
        }
    }

    pub(super) fn on_revoke(&mut self, frame: &Frame<'_>) -> Result<(), Status> {
        self.update_remote(self.handle_of(frame)?, |remote| remote.revoked = true);
        Ok(())
    }

    pub(in crate::protocol) fn on_taken(&mut self, frame: &Frame<'_>) -> Result<(), Status> {
        self.update_remote(self.handle_of(frame)?, |remote| {
            remote.notices = remote.notices.saturating_sub(TAKEN);
        });
        Ok(())
    }

    fn handle_of(&self, frame: &Frame<'_>) -> Result<u64, Status> {
        let number = u16::try_from(frame.header.call.get()).ok();
        let handle = number.and_then(|number| self.regions.user.handles.get(&number));
        (handle.copied()).ok_or_else(|| violation("news of a region that it never exposed"))
    }

    /// Changes a region, starts the actions that then may, and agrees to its revocation once none
    /// is left.
    fn update_remote(&mut self, handle: u64, change: impl FnOnce(&mut Remote)) {
        let user = &mut self.regions.user;
        let Some(remote) = user.remotes.get_mut(&handle) else {
            return;
        };
        change(remote);
        let number = remote.number;
        while let Some((path, work)) = remote.start_next() {
            match path {
                Path::Link => self.regions.commands.push_back(Command::Submit(work)),
                Path::Frames => user.framer.push(number, work),
            }
        }
        if let Some(mapping) = &remote.mapping {
            mapping.set_open(!remote.revoked && remote.running + remote.waiting.len() == 0);
        }
        if remote.revoked && remote.running == 0 {
            user.remotes.remove(&handle);
            user.handles.remove(&number);
            self.tell(Kind::Revoked, number, &[]);
        }
    }

    /// The length of the region that the peer has exposed under `handle`, and any mapping of it.
    pub(crate) fn remote_region(
        &self,
        handle: u64,
    ) -> Result<(usize, Option<Arc<Mapping>>), Status> {
        let remote = self.remote(handle)?;
        Ok((remote.len, remote.mapping.clone()))
    }

    fn remote(&self, handle: u64) -> Result<&Remote, Status> {
        let remote = self.regions.user.remotes.get(&handle);
        remote.filter(|remote| !remote.revoked).ok_or_else(|| {
            Status::not_found("the region has been revoked, or belongs to another connection")
        })
    }

    /// Begins actions at their offsets, unless any of them is out of bounds. The immediate value of
    /// a write is the user's 16 bits. The caller must [`Protocol::forget_batch`] the key.
    pub(crate) fn submit(
        &mut self,
        handle: u64,
        actions: Vec<(usize, Action)>,
    ) -> Result<Key, Status> {
        let &Remote {
            number,
            len,
            access,
            key,
            key_access,
            ..
        } = self.remote(handle)?;
        let mut needs_frames = false;
        for (offset, action) in &actions {
            let (needed, reach) = (action.needs(), action.len());
            check(len, access, needed, *offset, reach)?;
            self.check_message(reach)?;
            needs_frames |= !key_access.contains(needed);
        }
        let left = actions.len();
        let (batch, call) = self.calls.insert(State {
            opened: true,
            launched: true,
            finished: true,
            accepted: true,
            ended: left == 0,
            ..State::default()
        });
        let completions = std::iter::repeat_with(|| Completion::Written)
            .take(left)
            .collect();
        call.queues().batch = Some(RegionBatch { completions, left });
        for (place, (offset, mut action)) in actions.into_iter().enumerate() {
            self.serial += 1;
            let token = self.serial;
            self.regions.user.pending.insert(
                token,
                Pending {
                    handle,
                    batch,
                    place,
                },
            );
            if let Action::Write {
                immediate: Some(value),
                ..
            } = &mut action
            {
                *value |= u32::from(number) << 16;
            }
            // Each change of path costs a round trip, so small actions go along with a framed one.
            let (needed, reach) = (action.needs(), action.len());
            let path = match key_access.contains(needed) && !(needs_frames && reach <= PIECE) {
                true => Path::Link,
                false => Path::Frames,
            };
            let work = Work {
                token,
                key,
                offset,
                action,
            };
            self.update_remote(handle, |remote| remote.waiting.push_back((path, work)));
        }
        Ok(batch)
    }

    /// Takes in the end of one action.
    pub(crate) fn completed(&mut self, token: u64, completion: Result<Completion, Status>) {
        let Some(pending) = self.regions.user.pending.remove(&token) else {
            return;
        };
        self.update_remote(pending.handle, |remote| remote.running -= 1);
        let Some(call) = self.calls.get(pending.batch) else {
            return;
        };
        let Some(batch) = (call.queues.as_mut()).and_then(|queues| queues.batch.as_mut()) else {
            return;
        };
        match completion {
            Ok(completion) => batch.completions[pending.place] = completion,
            Err(status) => _ = call.status.get_or_insert(status),
        }
        batch.left -= 1;
        if batch.left == 0 {
            call.state.ended = true;
            self.woken.extend(call.receiver.take());
        }
    }

    /// The completions of a batch in order, or its first error, once it has ended.
    pub(crate) fn take_completions(&mut self, key: Key) -> Option<Result<Vec<Completion>, Status>> {
        let Some(call) = self.calls.get(key) else {
            return Some(Err(Status::unavailable(
                "the region's connection has closed",
            )));
        };
        let batch = call.queues.as_mut()?.batch.take_if(|_| call.state.ended)?;
        Some(call.status.take().map_or(Ok(batch.completions), Err))
    }

    /// Stops waiting for a batch. Its actions still take place.
    pub(crate) fn forget_batch(&mut self, key: Key) {
        self.remove(key);
    }
}
