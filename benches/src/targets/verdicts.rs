//! Whether a run met its targets, and by how much it missed.

use super::list::{self, TRANSPORTS};
use super::target::{Target, Verdict};
use crate::job::load::Stub;
use crate::rounds::Measured;

/// A verdict for every target whose own row is in `cell`.
pub(crate) fn judge(cell: &Measured) -> Vec<Verdict> {
    let mut named = list::named();
    named.retain(|target| target.cell == cell.cell && cell.row(&target.contender).is_some());
    let mut verdicts: Vec<_> = named.iter().map(|target| target.judge(cell)).collect();
    for transport in TRANSPORTS {
        for stub in [Stub::Proto, Stub::Trait, Stub::Rkyv] {
            let either = list::general(&cell.cell, cell.load, transport, stub);
            let (contender, figure) = (&either[0].contender, &either[0].figure);
            let covers = |named: &Target| (&named.contender, &named.figure) == (contender, figure);
            if !named.iter().any(covers) && cell.load.is_a_race() {
                verdicts.extend(judge_either(&either, cell));
            }
        }
    }
    verdicts
}

/// The verdict of the target that fares best. While one that could be met has not been measured,
/// missing the others means nothing.
fn judge_either(targets: &[Target], cell: &Measured) -> Option<Verdict> {
    let possible = targets.iter().filter(|target| !target.baselines.is_empty());
    let mut verdicts: Vec<_> = possible.map(|target| target.judge(cell)).collect();
    verdicts.sort_by(|a, b| a.gap().total_cmp(&b.gap()));
    let complete = verdicts.iter().all(|verdict| verdict.comparison.is_some());
    let best = verdicts.into_iter().next()?;
    (best.comparison.is_some() && (complete || !best.is_missed())).then_some(best)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cells;
    use crate::figures::Round;
    use crate::job::load::BASE;
    use crate::rounds::Row;
    use crate::targets::target::Comparison;

    fn row(contender: &str, p50s: &[f64]) -> Row {
        let round = |&p50| Round::default().with("p50_ns", p50);
        Row::new(contender, Ok(p50s.iter().map(round).collect()))
    }

    fn first(cell: &str, rows: Vec<Row>) -> Option<Comparison> {
        let cell = Measured {
            suite: String::new(),
            cell: cell.into(),
            load: BASE,
            rounds: 3,
            round_millis: 1,
            rows,
        };
        judge(&cell).into_iter().next()?.comparison
    }

    #[test]
    fn every_target_compares_rows_of_its_cell() {
        let cells = [cells::all(false), cells::all(true)].concat();
        for target in list::named() {
            let found = cells.iter().any(|cell| {
                let mut names = target.baselines.iter().chain([&target.contender]);
                cell.name == target.cell && names.all(|name| cell.contenders.contains(name))
            });
            assert!(found, "{} lacks {}", target.cell, target.describe());
        }
    }

    #[test]
    fn the_verdict_follows_the_ratios_within_rounds() {
        let own = row("ringcall-shm", &[60.0, 120.0, 360.0]);
        let baseline = row("iceoryx2-shm", &[100.0, 400.0, 600.0]);
        let comparison = first("lone", vec![own, baseline]).unwrap();
        assert_eq!((comparison.by_round, comparison.overall), (0.6, 0.3));
        assert_eq!((comparison.met, comparison.rounds_met), (false, 1));
        assert_eq!(comparison.gap, 360.0 / (0.35 * 600.0));
    }

    #[test]
    fn a_target_whose_baseline_failed_or_did_not_run_has_no_comparison() {
        let failed = Row::new("iceoryx2-shm", Err(anyhow::anyhow!("no memory")));
        assert!(first("lone", vec![row("ringcall-shm", &[1.0]), failed]).is_none());
        assert!(first("lone", vec![row("ringcall-shm", &[1.0])]).is_none());
    }

    #[test]
    fn any_other_row_must_halve_the_best_peer_or_come_near_its_floor() {
        let met = |p50s: &[f64]| {
            let names = ["ringcall-tcp", "floor-tcp", "tonic-tcp", "tarpc-tcp"];
            let rows = names.iter().zip(p50s).map(|(name, &p50)| row(name, &[p50]));
            first("other", rows.collect()).map(|comparison| (comparison.met, comparison.gap))
        };
        assert_eq!(met(&[60.0, 10.0, 900.0, 240.0]), Some((true, 0.5)));
        assert_eq!(met(&[60.0, 100.0, 900.0, 60.0]), Some((true, 0.5)));
        assert_eq!(met(&[60.0, 10.0, 900.0, 60.0]), Some((false, 2.0)));
        assert_eq!(met(&[60.0, 10.0, 900.0]), None);
    }
}
