//! What a row runs: a server, a client, and any departure from the cell's load.

use anyhow::Result;

use crate::figures::Round;
use crate::job::load::{Load, Scenario};
use crate::job::{Job, Transport};

pub(crate) struct Contender {
    pub(crate) name: String,
    pub(crate) transport: Transport,
    /// The server process: listens, calls [`announce`](crate::process::server::announce), and serves until
    /// it is killed.
    pub(crate) serve: fn(&Job) -> Result<()>,
    /// The client process: starts the server, and measures one round.
    pub(crate) run: fn(&Job) -> Result<Round>,
    vary: fn(&mut Load),
    countable: bool,
}

impl Contender {
    pub(super) fn new(
        name: impl Into<String>,
        transport: Transport,
        serve: fn(&Job) -> Result<()>,
        run: fn(&Job) -> Result<Round>,
    ) -> Self {
        Self {
            name: name.into(),
            transport,
            serve,
            run,
            vary: |_| {},
            countable: false,
        }
    }

    /// Makes it a variant that departs from the load of whichever cell it is in.
    pub(super) fn varied(self, vary: fn(&mut Load)) -> Self {
        Self { vary, ..self }
    }

    /// Says that it can run [`Scenario::Counted`], with no spinning.
    pub(super) fn countable(self) -> Self {
        Self {
            countable: true,
            ..self
        }
    }

    /// Whether its instructions per call are steady in a cell that has this load.
    pub(crate) fn can_be_counted(&self, load: Load) -> bool {
        let load = self.load(load);
        self.countable && load.scenario == Scenario::Echo && load.in_flight == 1
    }

    /// What it does in a cell that has this load.
    pub(crate) fn load(&self, mut load: Load) -> Load {
        (self.vary)(&mut load);
        load
    }
}
