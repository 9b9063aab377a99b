//! A bound on one figure of one row, and how a cell's rounds compare with it.

use serde::Serialize;

use self::Bound::{About, AtLeast, AtMost};
use crate::figures::{self, Figures, heading, show};
use crate::rounds::{Measured, Row};

pub(super) struct Target {
    pub(super) cell: String,
    pub(super) contender: String,
    pub(super) figure: String,
    bound: Bound,
    relation: Relation,
    /// The figure is compared with the best of these.
    pub(super) baselines: Vec<String>,
}

#[derive(Clone, Copy)]
pub(super) enum Bound {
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

pub(super) fn target(cell: &str, contender: &str, figure: &str, bound: Bound) -> Target {
    Target {
        cell: cell.to_owned(),
        contender: contender.to_owned(),
        figure: figure.to_owned(),
        bound,
        relation: Relation::Alone,
        baselines: Vec::new(),
    }
}

/// How one target fared.
#[derive(Serialize)]
pub(crate) struct Verdict {
    pub(crate) cell: String,
    pub(crate) target: String,
    /// `None` if a row that the target needs was left out or failed.
    #[serde(rename = "outcome")]
    pub(crate) comparison: Option<Comparison>,
}

#[derive(Serialize)]
pub(crate) struct Comparison {
    /// Whether `by_round` is within the bound.
    pub(crate) met: bool,
    /// How many times better the row's figure would have to be, to be on the bound.
    pub(crate) gap: f64,
    /// The comparison is made within each round, and the results are combined.
    pub(super) by_round: f64,
    /// The rounds are combined, and the results are compared.
    pub(super) overall: f64,
    pub(crate) rounds_met: usize,
    pub(crate) rounds: usize,
    /// `by_round` and `overall` with their unit.
    #[serde(skip)]
    pub(crate) shown: [String; 2],
}

impl Verdict {
    pub(crate) fn is_missed(&self) -> bool {
        self.comparison
            .as_ref()
            .is_some_and(|comparison| !comparison.met)
    }

    /// Infinite if it was not measured.
    pub(crate) fn gap(&self) -> f64 {
        let comparison = self.comparison.as_ref();
        comparison.map_or(f64::INFINITY, |comparison| comparison.gap)
    }
}

impl Target {
    /// Makes the bound one on the figure divided by the baseline's.
    pub(super) fn times(self, baselines: &[&str]) -> Self {
        self.against(Relation::Ratio, baselines)
    }

    /// Makes the bound one on the figure less the baseline's.
    pub(super) fn above(self, baselines: &[&str]) -> Self {
        self.against(Relation::Difference, baselines)
    }

    fn against(mut self, relation: Relation, baselines: &[&str]) -> Self {
        self.relation = relation;
        self.baselines = baselines.iter().map(ToString::to_string).collect();
        self
    }

    pub(super) fn judge(&self, cell: &Measured) -> Verdict {
        Verdict {
            cell: self.cell.clone(),
            target: self.describe(),
            comparison: self.compare(cell),
        }
    }

    fn compare(&self, cell: &Measured) -> Option<Comparison> {
        let overall = self.value_and_gap(cell, |row| Some(&row.overall))?.0;
        let rounds = 0..cell.row(&self.contender)?.rounds.len();
        let (values, gaps): (Vec<_>, Vec<_>) = rounds
            .map(|round| self.value_and_gap(cell, |row| row.rounds.get(round)))
            .collect::<Option<_>>()?;
        let by_round = figures::combine(&self.figure, values.clone());
        Some(Comparison {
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
    fn value_and_gap(
        &self,
        cell: &Measured,
        figures: impl Fn(&Row) -> Option<&Figures>,
    ) -> Option<(f64, f64)> {
        let value = |name: &String| figures(cell.row(name)?)?.get(&self.figure).copied();
        let own = value(&self.contender)?;
        let baselines: Vec<_> = self.baselines.iter().map(value).collect::<Option<_>>()?;
        let best = baselines.into_iter().reduce(match self.bound {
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

    pub(super) fn describe(&self) -> String {
        let bound = match self.bound {
            AtMost(bound) => format!("at most {}", self.show(bound)),
            AtLeast(bound) => format!("at least {}", self.show(bound)),
            About(bound) => format!("within 1% of {}", self.show(bound)),
        };
        let baselines = self.baselines.join(" and ");
        let against = match self.relation {
            Relation::Alone => baselines,
            Relation::Ratio => format!(" {baselines}"),
            Relation::Difference => format!(" above {baselines}"),
        };
        let (contender, figure) = (&self.contender, heading(&self.figure));
        format!("{contender} {figure}: {bound}{against}")
    }
}
