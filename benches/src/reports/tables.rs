//! A report as Markdown tables.

use std::io::Write;

use anyhow::Result;
use comfy_table::{CellAlignment, Table, presets};
use indexmap::IndexSet;

use super::report::{Host, Report};
use crate::figures::{heading, show};
use crate::job::Cores;
use crate::rounds::{Measured, Row};
use crate::targets::Verdict;

pub(crate) fn print(report: &Report, out: &mut dyn Write, each_round: bool) -> Result<()> {
    let (Host { cpu, cores, .. }, label) = (&report.host, report.host.label());
    let Cores { client, server } = cores;
    let tunables = &report.host.glibc_tunables;
    writeln!(
        out,
        "{cpu}; client on core {client}, server on core {server}"
    )?;
    writeln!(out, "every process has GLIBC_TUNABLES={tunables}")?;
    for measured in &report.cells {
        let Measured {
            cell,
            load,
            rounds,
            round_millis,
            rows,
            ..
        } = measured;
        let length = format!("{rounds} x {round_millis} ms{label}");
        writeln!(out, "\n## {cell}: {load}; {length}")?;
        print_figures(out, rows)?;
        print_counters(out, rows)?;
        if each_round {
            print_rounds(out, measured)?;
        }
        for row in rows {
            if let Some(error) = &row.error {
                writeln!(out, "\n{} FAILED: {error}", row.contender)?;
            }
        }
    }
    let (mut gaps, others): (Vec<_>, _) = report.targets.iter().partition(|v| v.is_missed());
    gaps.sort_by(|a, b| b.gap().total_cmp(&a.gap()));
    for (title, verdicts) in [("targets", others), ("gaps, from worst to least", gaps)] {
        if !verdicts.is_empty() {
            writeln!(out, "\n## {title}{label}")?;
            print_verdicts(out, &verdicts)?;
        }
    }
    Ok(())
}

/// What follows `prefix` in the names of the figures that `rows` have.
fn names(rows: &[Row], prefix: &str) -> IndexSet<String> {
    let names = rows.iter().flat_map(|row| row.overall.keys());
    names
        .filter_map(|name| Some(name.strip_prefix(prefix)?.to_owned()))
        .collect()
}

fn shown(row: &Row, name: &str) -> String {
    row.overall
        .get(name)
        .map_or_else(String::new, |&value| show(name, value))
}

fn print_figures(out: &mut dyn Write, rows: &[Row]) -> Result<()> {
    let mut names = names(rows, "");
    names.retain(|name| !name.starts_with("client_") && !name.starts_with("server_"));
    let lines = rows
        .iter()
        .map(|row| line(&row.contender, names.iter().map(|name| shown(row, name))));
    print_table(
        out,
        1,
        line("", names.iter().map(|name| heading(name))),
        lines,
    )
}

fn print_counters(out: &mut dyn Write, rows: &[Row]) -> Result<()> {
    let names = names(rows, "client_");
    let sides = rows
        .iter()
        .flat_map(|row| [(row, "client"), (row, "server")]);
    let lines = sides.filter_map(|(row, side)| {
        let cells: Vec<_> = names
            .iter()
            .map(|name| shown(row, &format!("{side}_{name}")))
            .collect();
        let counted = cells.iter().any(|cell| !cell.is_empty());
        counted.then(|| line(&format!("{} {side}", row.contender), cells))
    });
    print_table(
        out,
        1,
        line("", names.iter().map(|name| heading(name))),
        lines,
    )
}

fn print_rounds(out: &mut dyn Write, measured: &Measured) -> Result<()> {
    let name = measured.load.figure();
    let lines = (0..measured.rounds).map(|round| {
        let value = |row: &Row| Some(show(name, *row.rounds.get(round)?.get(name)?));
        let cells = measured
            .rows
            .iter()
            .map(|row| value(row).unwrap_or_default());
        line(&format!("round {}", round + 1), cells)
    });
    let contenders = measured.rows.iter().map(|row| row.contender.clone());
    print_table(out, 1, line(&heading(name), contenders), lines)
}

fn print_verdicts(out: &mut dyn Write, verdicts: &[&Verdict]) -> Result<()> {
    let lines = verdicts.iter().map(|verdict| {
        let mut line = vec![verdict.cell.clone(), verdict.target.clone()];
        match &verdict.comparison {
            Some(comparison) => {
                line.push(match comparison.met {
                    true => "met".into(),
                    false => format!("MISSED by {:.2} x", comparison.gap),
                });
                line.extend(comparison.shown.clone());
                line.push(format!(
                    "{} of {}",
                    comparison.rounds_met, comparison.rounds
                ));
            }
            None => line.push("not measured".into()),
        }
        line
    });
    let header = [
        "cell",
        "target",
        "verdict",
        "by round",
        "overall",
        "rounds met",
    ];
    print_table(out, 3, header.map(String::from).into(), lines)
}

fn line(label: &str, cells: impl IntoIterator<Item = String>) -> Vec<String> {
    std::iter::once(label.to_owned()).chain(cells).collect()
}

/// Prints a Markdown table, if it has any lines. After `text_columns`, cells are numbers.
fn print_table(
    out: &mut dyn Write,
    text_columns: usize,
    header: Vec<String>,
    lines: impl Iterator<Item = Vec<String>>,
) -> Result<()> {
    let mut table = Table::new();
    table
        .load_style(presets::ASCII_MARKDOWN)
        .set_header(header)
        .add_rows(lines);
    for column in table.column_iter_mut().skip(text_columns) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    if !table.is_empty() {
        writeln!(out, "\n{table}")?;
    }
    Ok(())
}
