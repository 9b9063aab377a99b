//! What each card can do, and its quirks, as its driver's source has them.

use crate::transport::rdma::RdmaOptions;

/// What a card's atomics are atomic against.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Atomics {
    None,
    /// Each other. It reads the word in one move, and writes it back in another.
    Device,
    /// The CPU too.
    Global,
    /// It claims that, and fails each one.
    Broken,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SharedQueues {
    None,
    /// It claims them, and fails to make one.
    Broken,
    Working,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Profile {
    pub(crate) name: &'static str,
    /// A SEND or a WRITE completes before it has arrived, and one with no receive is fatal.
    pub(crate) is_iwarp: bool,
    /// The most inline data that it takes, and whether it grants all that whatever is asked.
    pub(crate) inline: u32,
    pub(crate) rounds_inline_up: bool,
    /// It reads inline data like any other.
    pub(crate) ignores_inline: bool,
    pub(crate) shared_queues: SharedQueues,
    pub(crate) atomics: Atomics,
    pub(crate) reads: u8,
    /// The target of a READ must be open to remote writes.
    pub(crate) needs_open_sink: bool,
    /// A destroyed queue pair's completions vanish.
    pub(crate) discards_completions: bool,
    /// A longer chain of receives rings no doorbell.
    pub(crate) longest_chain: usize,
    /// It reads a page or more of an unsignalled request after a later one has completed.
    pub(crate) reads_unsignalled_late: bool,
    /// These are the host's, and not the card's.
    pub(crate) memlock: Option<usize>,
    pub(crate) depths: [u32; 2],
}

pub(crate) const SOFT_ROCE: Profile = Profile {
    name: "rxe",
    is_iwarp: false,
    inline: 512,
    rounds_inline_up: false,
    ignores_inline: false,
    shared_queues: SharedQueues::Working,
    atomics: Atomics::Device,
    reads: 128,
    needs_open_sink: false,
    discards_completions: false,
    longest_chain: usize::MAX,
    reads_unsignalled_late: false,
    memlock: None,
    depths: [32, 32],
};

pub(crate) const MLX5: Profile = Profile {
    name: "mlx5",
    inline: 252,
    rounds_inline_up: true,
    reads: 16,
    discards_completions: true,
    ..SOFT_ROCE
};

pub(crate) const BNXT_RE: Profile = Profile {
    name: "bnxt_re",
    inline: 96,
    atomics: Atomics::Global,
    reads: 126,
    discards_completions: true,
    ..SOFT_ROCE
};

pub(crate) const IRDMA_ROCE: Profile = Profile {
    name: "irdma on RoCE",
    inline: 101,
    shared_queues: SharedQueues::None,
    atomics: Atomics::None,
    ..SOFT_ROCE
};

pub(crate) const IRDMA_IWARP: Profile = Profile {
    name: "irdma on iWARP",
    is_iwarp: true,
    needs_open_sink: true,
    ..IRDMA_ROCE
};

pub(crate) const ERDMA: Profile = Profile {
    name: "erdma",
    inline: 96,
    atomics: Atomics::Global,
    ..IRDMA_IWARP
};

pub(crate) const MANA: Profile = Profile {
    name: "MANA",
    inline: u32::MAX,
    ignores_inline: true,
    longest_chain: 255,
    ..IRDMA_ROCE
};

pub(crate) const SOFT_IWARP: Profile = Profile {
    name: "siw",
    is_iwarp: true,
    inline: 80,
    atomics: Atomics::None,
    reads_unsignalled_late: true,
    ..SOFT_ROCE
};

pub(crate) const CARDS: [Profile; 8] = [
    SOFT_ROCE,
    MLX5,
    BNXT_RE,
    IRDMA_ROCE,
    IRDMA_IWARP,
    ERDMA,
    MANA,
    SOFT_IWARP,
];

impl Profile {
    pub(crate) fn options(&self) -> RdmaOptions {
        let options = RdmaOptions::new().send_queue_depth(self.depths[0]).unwrap();
        options.receive_queue_depth(self.depths[1]).unwrap()
    }
}
