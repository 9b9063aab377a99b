//! The cells and rows that the command line asks for.

use std::io::Write;

use anyhow::{Result, ensure};

use super::options::Options;
use crate::cells::{self, Cell};
use crate::contenders;
use crate::job::load::{Load, Scenario};
use crate::process::network::emulated;

/// How much longer a round lasts in the Soft-RoCE guest, where everything is that much slower.
const EMULATED: u64 = 10;

/// The cells that can run here, with the contenders that this build has.
fn available(options: &Options) -> Vec<Cell> {
    let rdma = options.rdma.is_some();
    let mut cells = cells::all(rdma);
    // A real device's link is not the benchmark's to take down.
    cells.retain(|cell| cell.load.scenario != Scenario::Cut || !rdma || emulated());
    for cell in &mut cells {
        cell.contenders
            .retain(|name| contenders::find(name).is_ok());
        if emulated() {
            cell.millis *= EMULATED;
            cell.rounds = cell.rounds.min(5);
        }
    }
    cells
}

pub(crate) fn list(options: &Options, out: &mut dyn Write) -> Result<()> {
    for suite in available(options).chunk_by(|a, b| a.suite == b.suite) {
        writeln!(out, "{}", suite[0].suite)?;
        for Cell { name, load, .. } in suite {
            writeln!(out, "  {name:24}{load}")?;
        }
    }
    Ok(())
}

pub(crate) fn choose(options: &Options) -> Result<Vec<Cell>> {
    let names = |name: &str, cell: &Cell| ["all", cell.suite, &cell.name].contains(&name);
    let mut cells = available(options);
    for name in &options.names {
        ensure!(
            cells.iter().any(|cell| names(name, cell)),
            "no suite or cell is named {name:?}: see --list"
        );
    }
    cells.retain(|cell| options.names.iter().any(|name| names(name, cell)));

    let selects = |part: &String, name: &String| match contenders::find(part) {
        Ok(_) => name == part,
        Err(_) => name.contains(part),
    };
    let only = &options.only;
    let mut chosen: Vec<Cell> = Vec::new();
    for mut cell in cells.iter().flat_map(|cell| reshape(cell, options)) {
        cell.rounds = options.rounds.unwrap_or(cell.rounds);
        cell.millis = options.millis.unwrap_or(cell.millis);
        cell.instructions = options.instructions;
        let rows = &mut cell.contenders;
        rows.retain(|name| only.is_empty() || only.iter().any(|part| selects(part, name)));
        let repeats = |other: &Cell| other.load == cell.load && other.contenders == *rows;
        if !chosen.iter().any(repeats) && !rows.is_empty() {
            chosen.push(cell);
        }
    }
    let rows = cells.into_iter().flat_map(|cell| cell.contenders);
    let rows: indexmap::IndexSet<_> = rows.collect();
    ensure!(
        !chosen.is_empty(),
        "no row matches the filters; in this build, these cells have {}",
        Vec::from_iter(rows).join(", ")
    );
    Ok(chosen)
}

/// Gives a cell the sizes and the calls in flight of the command line. One that this changes is
/// renamed, since the targets of the old name are not meant for it.
fn reshape(cell: &Cell, options: &Options) -> Vec<Cell> {
    let or_usual = |given: &[usize], usual| match given {
        [] => vec![usual],
        given => given.to_vec(),
    };
    let usual = options.size.is_empty() && options.in_flight.is_empty();
    let mut reshaped = Vec::new();
    if usual || cell.load.scenario == Scenario::Echo {
        for size in or_usual(&options.size, cell.load.size) {
            for in_flight in or_usual(&options.in_flight, cell.load.in_flight) {
                let mut new = cell.clone();
                new.load = Load {
                    size,
                    in_flight,
                    ..cell.load
                };
                if new.load != cell.load {
                    new.name = format!("{}/{size}x{in_flight}", cell.name);
                }
                reshaped.push(new);
            }
        }
    }
    reshaped
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn chosen(arguments: &str) -> Result<Vec<Cell>> {
        choose(&Options::parse_from(arguments.split(' ')))
    }

    #[test]
    fn a_size_replaces_a_cell_s_own() {
        let cells = chosen("bench lone many --size 9").unwrap();
        let shape = |cell: &Cell| (cell.load.size, cell.load.in_flight);
        assert_eq!(Vec::from_iter(cells.iter().map(shape)), [(9, 1), (9, 64)]);
    }

    #[test]
    fn a_whole_name_selects_one_row_and_a_part_selects_all_that_have_it() {
        let rows = |arguments| Vec::from_iter(chosen(arguments).unwrap().remove(0).contenders);
        assert_eq!(rows("bench lone --only ringcall-shm"), ["ringcall-shm"]);
        assert_eq!(
            rows("bench lone --only rkyv"),
            ["ringcall-shm-rkyv", "ringcall-tcp-rkyv"]
        );
    }

    #[test]
    fn a_name_that_matches_nothing_says_what_there_is() {
        let error = |arguments| chosen(arguments).err().unwrap().to_string();
        assert!(error("bench --only pigeon").contains("floor-shm"));
        assert!(error("bench pigeon").contains("--list"));
    }

    #[test]
    fn no_two_suites_or_cells_share_a_name() {
        let cells = cells::all(false);
        for cell in &cells {
            let same = |other: &&Cell| other.name == cell.name || other.suite == cell.name;
            assert_eq!(cells.iter().filter(same).count(), 1, "{}", cell.name);
        }
    }
}
