//! Ties a Unix socket to the process at the other end of a TLS session.
//!
//! A secret cannot do that alone, since a relay passes it on. So each side says inside TLS where
//! and who it is, and the other compares that with what the kernel says of the socket.

use std::os::unix::fs::MetadataExt;

use prost::Message;
use rustix::process::{geteuid, getpid};
use tokio::net::UnixStream;

use crate::transport::{Options, failed};
use crate::types::Status;

/// A process, by its own account. Namespaces are named by their inode numbers.
#[derive(Clone, Message)]
struct Credentials {
    #[prost(string, tag = "1")]
    boot_id: String,
    #[prost(uint64, tag = "2")]
    net_namespace: u64,
    #[prost(uint64, tag = "3")]
    pid_namespace: u64,
    #[prost(uint64, tag = "4")]
    user_namespace: u64,
    #[prost(int32, tag = "5")]
    pid: i32,
    #[prost(uint32, tag = "6")]
    uid: u32,
}

impl Credentials {
    fn own() -> std::io::Result<Self> {
        let namespace = |kind| std::fs::metadata(format!("/proc/thread-self/ns/{kind}"));
        // A kernel that is built without a kind of namespace has only the one.
        let number = |kind| match namespace(kind) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                namespace("mnt").map(|_| 0)
            }
            found => found.map(|file| file.ino()),
        };
        Ok(Self {
            boot_id: std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?,
            net_namespace: number("net")?,
            pid_namespace: number("pid")?,
            user_namespace: number("user")?,
            pid: getpid().as_raw_nonzero().get(),
            uid: geteuid().as_raw(),
        })
    }
}

/// How the two sides found each other.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::transport) enum SocketKind {
    /// By a name that the server held before it told the client. Nobody else in its network
    /// namespace can have that name meanwhile.
    Abstract,
    File,
}

/// This side's credentials under TLS. Without TLS nobody is authenticated, and nothing is checked.
pub(in crate::transport) struct Verifier(Option<Credentials>);

impl Verifier {
    pub(in crate::transport) fn new(options: &Options) -> Result<Self, Status> {
        let own = options.has_tls().then(Credentials::own).transpose();
        own.map(Self).map_err(failed(
            "read /proc, which shared memory needs under TLS to check its peer",
        ))
    }

    /// What to tell the peer.
    pub(in crate::transport) fn claim(&self) -> Vec<u8> {
        self.0.as_ref().map_or(Vec::new(), Message::encode_to_vec)
    }

    /// Fails unless the other end of `socket` is the process that made `claim`.
    pub(in crate::transport) fn verify(
        &self,
        claim: &[u8],
        socket: &UnixStream,
        kind: SocketKind,
    ) -> Result<(), Status> {
        let Some(own) = &self.0 else { return Ok(()) };
        let peer = Credentials::decode(claim).map_err(failed("decode the peer's credentials"))?;
        let seen = socket.peer_cred();
        let seen = seen.map_err(failed("identify the Unix socket's peer"))?;
        compare(own, &peer, (seen.pid(), seen.uid()), kind).map_err(|problem| {
            Status::unavailable(format!(
                "shared memory cannot be tied to the peer that TLS has authenticated: {problem}"
            ))
        })
    }
}

/// `pid` and `uid` are the kernel's word on the socket's peer, in this side's namespaces.
fn compare(
    own: &Credentials,
    peer: &Credentials,
    (pid, uid): (Option<i32>, u32),
    kind: SocketKind,
) -> Result<(), &'static str> {
    let pids_compare = own.pid_namespace == peer.pid_namespace;
    let uids_compare = own.user_namespace == peer.user_namespace;
    let holds_name = kind == SocketKind::Abstract && own.net_namespace == peer.net_namespace;
    // A server may have given up root since it began to listen.
    let is_other_user = uid != peer.uid && uid != 0;
    if own.boot_id != peer.boot_id {
        Err("it is on another host, or its container has a boot id of its own; use TCP")
    } else if (pids_compare && pid != Some(peer.pid)) || (uids_compare && is_other_user) {
        Err("another process is at the other end of the Unix socket; connect with no relay")
    } else if !(pids_compare || uids_compare || holds_name) {
        Err("it has another PID namespace and another user namespace; share one, or use TCP")
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::SocketKind::{Abstract, File};
    use super::*;

    /// Whether a peer with the id 7 and the user 1000 passes, from these namespaces.
    fn passes(
        boot_id: &str,
        [net, pid, user]: [u64; 3],
        seen: (i32, u32),
        kind: SocketKind,
    ) -> bool {
        let peer = Credentials {
            boot_id: boot_id.into(),
            net_namespace: net,
            pid_namespace: pid,
            user_namespace: user,
            pid: 7,
            uid: 1000,
        };
        compare(&Credentials::default(), &peer, (Some(seen.0), seen.1), kind).is_ok()
    }

    #[test]
    fn a_peer_passes_if_anything_that_the_kernel_knows_vouches_for_it() {
        assert!(passes("", [0, 0, 0], (7, 1000), File));
        assert!(passes("", [1, 1, 0], (0, 1000), File));
        assert!(passes("", [1, 0, 1], (7, 65534), File));
        assert!(passes("", [0, 0, 0], (7, 0), File));
        assert!(passes("", [0, 1, 1], (0, 65534), Abstract));
    }

    #[test]
    fn another_host_process_or_user_does_not_pass() {
        for kind in [Abstract, File] {
            assert!(!passes("other", [0, 0, 0], (7, 1000), kind));
            assert!(!passes("", [0, 0, 0], (8, 1000), kind));
            assert!(!passes("", [0, 1, 0], (7, 1001), kind));
            assert!(!passes("", [1, 1, 1], (7, 1000), kind));
        }
        assert!(!passes("", [0, 1, 1], (7, 1000), File));
    }
}
