//! This tree's figures beside those that the last release's own bench gives in the same run.

use std::{
    path::Path,
    process::{Command, ExitCode, Stdio},
};

use crate::rig::{middle, number};

/// One round cannot tell a tenth from noise, so a group with a figure that is worse gets this many,
/// and their medians count.
const MOST_ROUNDS: usize = 3;
const TOLERATED: f64 = 1.1;

/// One row of a bench's table, with its value from each round.
struct Figure {
    what: String,
    unit: String,
    more_is_better: bool,
    values: Vec<f64>,
}

impl Figure {
    fn parse(row: &str) -> Option<Self> {
        let cells: Vec<&str> = row.split('|').map(str::trim).collect();
        let ["", what, measured, _baseline, _result, target, _met, ""] = cells[..] else {
            return None;
        };
        let (value, unit) = measured.split_once(' ').unwrap_or((measured, ""));
        Some(Self {
            what: what.into(),
            unit: unit.into(),
            more_is_better: target.starts_with('≥'),
            values: vec![value.parse().ok()?],
        })
    }

    fn median(&self) -> f64 {
        middle(self.values.clone())
    }
}

/// Runs one group of a bench program, and adds its rows to `figures`.
fn take_round(program: &Path, group: &str, figures: &mut Vec<Figure>) {
    let output = Command::new(program)
        .arg(group)
        .env_remove(crate::RELEASED)
        .stderr(Stdio::inherit())
        .output()
        .unwrap();
    // A missed target is 1, and leaves the table whole.
    assert!(
        matches!(output.status.code(), Some(0 | 1)),
        "{} {group} failed",
        program.display()
    );
    for row in String::from_utf8_lossy(&output.stdout)
        .lines()
        .filter_map(Figure::parse)
    {
        match figures.iter_mut().find(|figure| figure.what == row.what) {
            Some(figure) => figure.values.extend(row.values),
            None => figures.push(row),
        }
    }
}

/// A figure of this tree's, and the release's value for it.
struct Pair<'a> {
    ours: &'a Figure,
    before: f64,
}

impl Pair<'_> {
    fn holds(&self) -> bool {
        let now = self.ours.median();
        if self.ours.more_is_better {
            now * TOLERATED >= self.before
        } else {
            now <= self.before.max(0.0) * TOLERATED
        }
    }

    fn print(&self) {
        let Figure { what, unit, .. } = self.ours;
        let now = self.ours.median();
        let ratio = if self.before > 0.0 {
            format!("{:.2}", now / self.before)
        } else {
            String::new()
        };
        let verdict = if self.holds() { "yes" } else { "**no**" };
        println!(
            "| {what} | {} {unit} | {} {unit} | {ratio} | {verdict} |",
            number(now),
            number(self.before)
        );
    }
}

fn pairs<'a>(ours: &'a [Figure], theirs: &[Figure]) -> Vec<Pair<'a>> {
    let pair = |ours: &'a Figure| {
        Some(Pair {
            ours,
            before: theirs.iter().find(|old| old.what == ours.what)?.median(),
        })
    };
    ours.iter().filter_map(pair).collect()
}

pub fn compare(released: &Path, groups: &[String]) -> ExitCode {
    let this = std::env::current_exe().unwrap();
    let mut status = ExitCode::SUCCESS;
    println!("| What | This tree | The release | Ratio | Within a tenth |\n|---|---|---|---|---|");
    for group in groups {
        let mut ours = Vec::new();
        let mut theirs = Vec::new();
        for round in 1..=MOST_ROUNDS {
            take_round(released, group, &mut theirs);
            // The release has no figures for a group that is newer.
            if !theirs.is_empty() {
                take_round(&this, group, &mut ours);
            }
            if round == 1 && pairs(&ours, &theirs).iter().all(Pair::holds) {
                break;
            }
        }
        for pair in pairs(&ours, &theirs) {
            pair.print();
            if !pair.holds() {
                status = ExitCode::FAILURE;
            }
        }
    }
    status
}
