//! What the rounds of a cell add up to.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::figures::{self, Figures, Round};
use crate::job::load::Load;

/// The rows of one cell, which were measured in turns.
#[derive(Serialize, Deserialize)]
pub(crate) struct Measured {
    pub(crate) suite: String,
    pub(crate) cell: String,
    pub(crate) load: Load,
    pub(crate) rounds: usize,
    pub(crate) round_millis: u64,
    pub(crate) rows: Vec<Row>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Row {
    pub(crate) contender: String,
    pub(crate) overall: Figures,
    /// Quantiles of the timed calls, each with its nanoseconds.
    pub(crate) quantiles: Vec<(f64, u64)>,
    pub(crate) rounds: Vec<Figures>,
    /// Why the row has no figures.
    pub(crate) error: Option<String>,
}

impl Measured {
    pub(crate) fn row(&self, contender: &str) -> Option<&Row> {
        self.rows.iter().find(|row| row.contender == contender)
    }
}

impl Row {
    pub(crate) fn new(contender: &str, rounds: Result<Vec<Round>>) -> Self {
        let error = rounds.as_ref().err().map(|error| format!("{error:#}"));
        let rounds = rounds.unwrap_or_default();
        Self {
            contender: contender.to_owned(),
            overall: figures::overall(&rounds),
            quantiles: figures::quantiles(&rounds),
            rounds: rounds.into_iter().map(|round| round.figures).collect(),
            error,
        }
    }
}
