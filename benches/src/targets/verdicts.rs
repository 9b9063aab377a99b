//! Whether a run met its targets, and by how much it missed.

use serde::Serialize;

use self::Bound::{About, AtLeast, AtMost};
use super::list::{self, TRANSPORTS};
use crate::figures::{self, Figures, heading, show};
use crate::job::load::Stub;
use crate::rounds::{Measured, Row};

pub(crate) struct Target {
    cell: String,
    contender: String,
    figure: String,
    bound: Bound,
    relation: Relation,
    /// The figure is compared with the best of these.
    rivals: Vec<String>,
    /// Whether it is something to push toward, once the others are met.
    stretch: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum Bound {
    AtMost(f64),
    AtLeast(f64),
    /// Within 1%, which leaves room for keepalives and for the call that fetches the counters.
    About(f64),
}

#[derive(Clone, Copy, PartialEq)]
enum Relation {
    Alone,
    Ratio,
    Difference,
}

pub(crate) fn target(cell: &str, contender: &str, figure: &str, bound: Bound) -> Target {
    Target {
        cell: cell.to_owned(),
        contender: contender.to_owned(),
        figure: figure.to_owned(),
        bound,
        relation: Relation::Alone,
        rivals: Vec::new(),
        stretch: false,
    }
}

/// How one target fared.
#[derive(Serialize)]
pub(crate) struct Verdict {
    pub(crate) cell: String,
    pub(crate) target: String,
    /// `None` if a row that the target needs was left out or failed.
    pub(crate) outcome: Option<Outcome>,
}

#[derive(Serialize)]
pub(crate) struct Outcome {
    /// Whether `by_round` is within the bound.
    pub(crate) met: bool,
    /// How many times better the row's figure would have to be, to be on the bound.
    pub(crate) gap: f64,
    /// The comparison is made within each round, and the results are combined.
    by_round: f64,
    /// The rounds are combined, and the results are compared.
    overall: f64,
    pub(crate) rounds_met: usize,
    pub(crate) rounds: usize,
    /// `by_round` and `overall` with their unit.
    #[serde(skip)]
    pub(crate) shown: [String; 2],
}

impl Verdict {
    pub(crate) fn is_missed(&self) -> bool {
        self.outcome.as_ref().is_some_and(|outcome| !outcome.met)
    }

    /// Infinite if it was not measured.
    pub(crate) fn gap(&self) -> f64 {
        let outcome = self.outcome.as_ref();
        outcome.map_or(f64::INFINITY, |outcome| outcome.gap)
    }
}

/// A verdict for every target whose own row is in `cell`.
pub(crate) fn judge(cell: &Measured) -> Vec<Verdict> {
    let mut named = list::named();
    named.retain(|target| target.cell == cell.cell && cell.row(&target.contender).is_some());
    let mut verdicts: Vec<_> = named.iter().map(|target| target.judge(cell)).collect();
    for over in TRANSPORTS {
        for stub in [Stub::Proto, Stub::Trait, Stub::Rkyv] {
            let either = list::general(&cell.cell, cell.load, over, stub);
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
    let possible = targets.iter().filter(|target| !target.rivals.is_empty());
    let mut verdicts: Vec<_> = possible.map(|target| target.judge(cell)).collect();
    verdicts.sort_by(|a, b| a.gap().total_cmp(&b.gap()));
    let complete = verdicts.iter().all(|verdict| verdict.outcome.is_some());
    let best = verdicts.into_iter().next()?;
    (best.outcome.is_some() && (complete || !best.is_missed())).then_some(best)
}

impl Target {
    /// Makes the bound one on the figure divided by the rival's.
    pub(crate) fn times(self, rivals: &[&str]) -> Self {
        self.against(Relation::Ratio, rivals)
    }

    /// Makes the bound one on the figure less the rival's.
    pub(crate) fn above(self, rivals: &[&str]) -> Self {
        self.against(Relation::Difference, rivals)
    }

    pub(crate) fn stretch(mut self) -> Self {
        self.stretch = true;
        self
    }

    fn against(mut self, relation: Relation, rivals: &[&str]) -> Self {
        self.relation = relation;
        self.rivals = rivals.iter().map(ToString::to_string).collect();
        self
    }

    fn judge(&self, cell: &Measured) -> Verdict {
        Verdict {
            cell: self.cell.clone(),
            target: self.describe(),
            outcome: self.outcome(cell),
        }
    }

    fn outcome(&self, cell: &Measured) -> Option<Outcome> {
        let overall = self.compare(cell, |row| Some(&row.overall))?.0;
        let rounds = 0..cell.row(&self.contender)?.rounds.len();
        let (values, gaps): (Vec<_>, Vec<_>) = rounds
            .map(|round| self.compare(cell, |row| row.rounds.get(round)))
            .collect::<Option<_>>()?;
        let by_round = figures::combine(&self.figure, values.clone());
        Some(Outcome {
            met: self.allows(by_round),
            gap: figures::combine(&self.figure, gaps),
            by_round,
            overall,
            rounds_met: values.iter().filter(|&&value| self.allows(value)).count(),
            rounds: values.len(),
            shown: [self.show(by_round), self.show(overall)],
        })
    }

    /// The value that the bound is on, and the gap.
    fn compare(
        &self,
        cell: &Measured,
        figures: impl Fn(&Row) -> Option<&Figures>,
    ) -> Option<(f64, f64)> {
        let value = |name: &String| figures(cell.row(name)?)?.get(&self.figure).copied();
        let own = value(&self.contender)?;
        let rivals: Vec<_> = self.rivals.iter().map(value).collect::<Option<_>>()?;
        let best = rivals.into_iter().reduce(match self.bound {
            AtLeast(_) => f64::max,
            AtMost(_) | About(_) => f64::min,
        });
        let (AtMost(bound) | AtLeast(bound) | About(bound)) = self.bound;
        let (value, allowed) = match self.relation {
            Relation::Alone => (own, bound),
            Relation::Ratio => (own / best?, bound * best?),
            Relation::Difference => (own - best?, bound + best?),
        };
        let gap = match self.bound {
            AtMost(_) => own / allowed,
            AtLeast(_) => allowed / own,
            About(_) => f64::max(own / allowed, allowed / own),
        };
        Some((value, gap))
    }

    fn allows(&self, value: f64) -> bool {
        match self.bound {
            AtMost(bound) => value <= bound,
            AtLeast(bound) => value >= bound,
            About(bound) => (value / bound - 1.0).abs() <= 0.01,
        }
    }

    fn show(&self, value: f64) -> String {
        match self.relation {
            Relation::Ratio => format!("{value:.2} x"),
            Relation::Alone | Relation::Difference => show(&self.figure, value),
        }
    }

    fn describe(&self) -> String {
        let bound = match self.bound {
            AtMost(bound) => format!("at most {}", self.show(bound)),
            AtLeast(bound) => format!("at least {}", self.show(bound)),
            About(bound) => format!("within 1% of {}", self.show(bound)),
        };
        let rivals = self.rivals.join(" and ");
        let against = match self.relation {
            Relation::Alone => rivals,
            Relation::Ratio => format!(" {rivals}"),
            Relation::Difference => format!(" above {rivals}"),
        };
        let stretch = if self.stretch { " (stretch)" } else { "" };
        let (contender, figure) = (&self.contender, heading(&self.figure));
        format!("{contender} {figure}: {bound}{against}{stretch}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cells;
    use crate::figures::Round;
    use crate::job::load::BASE;

    fn row(contender: &str, p50s: &[f64]) -> Row {
        let round = |&p50| Round::default().with("p50_ns", p50);
        Row::new(contender, Ok(p50s.iter().map(round).collect()))
    }

    fn first(cell: &str, rows: Vec<Row>) -> Option<Outcome> {
        let cell = Measured {
            suite: String::new(),
            cell: cell.into(),
            load: BASE,
            rounds: 3,
            round_millis: 1,
            rows,
        };
        judge(&cell).into_iter().next()?.outcome
    }

    #[test]
    fn every_target_compares_rows_of_its_cell() {
        let cells = [cells::all(false), cells::all(true)].concat();
        for target in list::named() {
            let found = cells.iter().any(|cell| {
                let mut names = target.rivals.iter().chain([&target.contender]);
                cell.name == target.cell && names.all(|name| cell.contenders.contains(name))
            });
            assert!(found, "{} lacks {}", target.cell, target.describe());
        }
    }

    #[test]
    fn the_verdict_follows_the_ratios_within_rounds() {
        let own = row("ringcall-shm", &[60.0, 120.0, 360.0]);
        let rival = row("iceoryx2-shm", &[100.0, 400.0, 600.0]);
        let outcome = first("lone", vec![own, rival]).unwrap();
        assert_eq!((outcome.by_round, outcome.overall), (0.6, 0.3));
        assert_eq!((outcome.met, outcome.rounds_met), (false, 1));
        assert_eq!(outcome.gap, 1.2);
    }

    #[test]
    fn a_target_whose_rival_failed_or_did_not_run_has_no_outcome() {
        let failed = Row::new("iceoryx2-shm", Err(anyhow::anyhow!("no memory")));
        assert!(first("lone", vec![row("ringcall-shm", &[1.0]), failed]).is_none());
        assert!(first("lone", vec![row("ringcall-shm", &[1.0])]).is_none());
    }

    #[test]
    fn any_other_row_must_halve_the_best_peer_or_come_near_its_floor() {
        let outcome = |p50s: &[f64]| {
            let names = ["ringcall-tcp", "floor-tcp", "tonic-tcp", "tarpc-tcp"];
            let rows = names.iter().zip(p50s).map(|(name, &p50)| row(name, &[p50]));
            first("other", rows.collect()).map(|outcome| (outcome.met, outcome.gap))
        };
        assert_eq!(outcome(&[60.0, 10.0, 900.0, 240.0]), Some((true, 0.5)));
        assert_eq!(outcome(&[60.0, 100.0, 900.0, 60.0]), Some((true, 0.5)));
        assert_eq!(outcome(&[60.0, 10.0, 900.0, 60.0]), Some((false, 2.0)));
        assert_eq!(outcome(&[60.0, 10.0, 900.0]), None);
    }
}
