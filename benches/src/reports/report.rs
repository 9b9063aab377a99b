//! A whole run with its verdicts, as it is saved in JSON and read back.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use indexmap::IndexMap;
use procfs::{CpuInfo, Current};
use serde::{Deserialize, Serialize};

use crate::job::Cores;
use crate::process::launch::tunables;
use crate::process::network::emulated;
use crate::rounds::Measured;
use crate::targets::{self, Verdict};

#[derive(Serialize, Deserialize)]
pub(crate) struct Report {
    #[serde(flatten)]
    pub(crate) host: Host,
    pub(crate) cells: Vec<Measured>,
    #[serde(skip_deserializing)]
    pub(super) targets: Vec<Verdict>,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub(crate) struct Host {
    pub(super) cpu: String,
    pub(super) cores: Cores,
    pub(super) glibc_tunables: String,
    emulated: bool,
}

impl Host {
    /// What follows a title.
    pub(crate) fn label(&self) -> &'static str {
        if self.emulated { " (emulated)" } else { "" }
    }
}

impl Report {
    pub(crate) fn new(cores: Cores, cells: Vec<Measured>) -> Result<Self> {
        let cpus = CpuInfo::current()?;
        let host = Host {
            cpu: cpus.model_name(0).unwrap_or("unknown CPU").to_owned(),
            cores,
            glibc_tunables: tunables(),
            emulated: emulated(),
        };
        Ok(Self::judged(host, cells))
    }

    /// Combines saved runs, and judges them by the targets of this build.
    pub(crate) fn read(files: &[PathBuf]) -> Result<Self> {
        let (mut host, mut cells) = (None, IndexMap::new());
        for file in files {
            let read = || anyhow::Ok(serde_json::from_slice::<Self>(&std::fs::read(file)?)?);
            let run = read().with_context(|| format!("cannot read a run from {file:?}"))?;
            ensure!(
                host.is_none_or(|host| host == run.host),
                "{file:?} was measured on another machine, or with other settings"
            );
            host = Some(run.host);
            cells.extend(run.cells.into_iter().map(|cell| (cell.cell.clone(), cell)));
        }
        let host = host.context("no file was given")?;
        Ok(Self::judged(host, cells.into_values().collect()))
    }

    fn judged(host: Host, cells: Vec<Measured>) -> Self {
        Self {
            host,
            targets: cells.iter().flat_map(targets::judge).collect(),
            cells,
        }
    }

    pub(crate) fn has_failed_rows(&self) -> bool {
        let mut rows = self.cells.iter().flat_map(|cell| &cell.rows);
        rows.any(|row| row.error.is_some())
    }
}
