//! What a contender's bytes travel over.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Transport {
    Shm,
    Unix,
    Tcp,
    Rdma,
    UcxShm,
    UcxTcp,
}

impl Transport {
    /// As it stands in a contender's name.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Unix => "unix",
            Self::Tcp => "tcp",
            Self::Rdma => "rdma",
            Self::UcxShm => "ucx-shm",
            Self::UcxTcp => "ucx-tcp",
        }
    }

    /// The scheme of ringcall's address.
    pub(crate) fn scheme(self) -> &'static str {
        self.ucx_lanes().map_or(self.name(), |_| "ucx")
    }

    /// Whether it works only within one host.
    pub(crate) fn is_local(self) -> bool {
        matches!(self, Self::Shm | Self::Unix | Self::UcxShm)
    }

    /// The value of `UCX_TLS`.
    pub(crate) fn ucx_lanes(self) -> Option<&'static str> {
        match self {
            Self::UcxShm => Some("shm"),
            Self::UcxTcp => Some("tcp"),
            _ => None,
        }
    }
}
