//! Results as text for people.

use std::time::{Duration, SystemTime};

use anstyle::Style;

use super::console::{BAD, DOUBTFUL, GOOD, plain};
use crate::{
    Capability, CommandSummary, Info, Size, State,
    host::{Report, Verdict},
};

pub struct Row<const N: usize> {
    /// That of the second cell, which is the row's state.
    pub style: Style,
    pub cells: [String; N],
}

/// Aligned columns.
pub fn table<const N: usize>(header: [&str; N], body: impl IntoIterator<Item = Row<N>>) -> String {
    let mut rows = vec![Row {
        style: Style::new(),
        cells: header.map(String::from),
    }];
    rows.extend(body);
    let mut widths = [0; N];
    for row in &mut rows {
        for (cell, width) in row.cells.iter_mut().zip(&mut widths) {
            *cell = plain(cell);
            *width = cell.chars().count().max(*width);
        }
    }
    let lines: Vec<String> = rows.iter().map(|row| row.aligned(widths)).collect();
    lines.join("\n")
}

impl<const N: usize> Row<N> {
    fn aligned(&self, widths: [usize; N]) -> String {
        let mut line = String::new();
        for (column, text) in self.cells.iter().enumerate() {
            let style = if column == 1 {
                self.style
            } else {
                Style::new()
            };
            let width = widths[column];
            line += &format!("{style}{text:width$}{style:#}  ");
        }
        line.trim_end().to_owned()
    }
}

/// The two largest units: `4m58s`, `2h5m`.
fn brief(duration: Duration) -> String {
    let whole = humantime::format_duration(Duration::from_secs(duration.as_secs())).to_string();
    whole.split(' ').take(2).collect()
}

fn since(timestamp: Option<&str>) -> String {
    timestamp
        .and_then(|text| humantime::parse_rfc3339(text).ok())
        .map_or("-".into(), |time| brief(time.elapsed().unwrap_or_default()))
}

fn until(timestamp: Option<&str>) -> String {
    let left = |time: SystemTime| brief(time.duration_since(SystemTime::now()).unwrap_or_default());
    timestamp
        .and_then(|text| humantime::parse_rfc3339(text).ok())
        .map_or("-".into(), left)
}

pub fn sandboxes(all: &[Info]) -> String {
    let size = |bytes: Option<u64>| bytes.map_or("-".into(), |bytes| Size::bytes(bytes).rounded());
    let row = |info: &Info| {
        let detail = match (&info.problem, info.stop_reason, &info.running[..]) {
            (Some(problem), ..) => problem.clone(),
            (_, Some(reason), _) => format!("reason: {reason}"),
            (_, _, []) => "-".into(),
            (_, _, [only]) => only.clone(),
            (_, _, [first, more @ ..]) => format!("{first} (and {} more)", more.len()),
        };
        let cells = [
            info.name.clone(),
            info.state.to_string(),
            info.spec.source.to_string(),
            since(info.created_at.as_deref()),
            size(info.memory_used),
            size(info.disk_used),
            until(info.idle_deadline.as_deref()),
            until(info.lifetime_deadline.as_deref()),
            until(info.hard_deadline.as_deref()),
            detail,
        ];
        Row {
            style: if info.state == State::Running {
                GOOD
            } else {
                DOUBTFUL
            },
            cells,
        }
    };
    table(
        [
            "NAME", "STATE", "RUNTIME", "AGE", "MEMORY", "DISK", "IDLE", "LIFETIME", "HARD",
            "DETAIL",
        ],
        all.iter().map(row),
    )
}

/// Every field that has a value, one a line.
pub fn fields(value: &serde_json::Value, indent: &str) -> String {
    use serde_json::Value::{Array, Null, Object, String as Text};
    let word = |value: &serde_json::Value| {
        plain(&if let Text(text) = value {
            text.clone()
        } else {
            value.to_string()
        })
    };
    let line = |(key, value): (&String, &serde_json::Value)| match value {
        Null => None,
        Array(items) if items.is_empty() => None,
        Object(inner) if inner.is_empty() => None,
        Array(items) => Some(format!(
            "{indent}{key}: {}",
            items.iter().map(word).collect::<Vec<_>>().join(", ")
        )),
        Object(_) => Some(format!(
            "{indent}{key}:\n{}",
            fields(value, &format!("{indent}  "))
        )),
        _ => Some(format!("{indent}{}: {}", plain(key), word(value))),
    };
    value
        .as_object()
        .into_iter()
        .flatten()
        .filter_map(line)
        .collect::<Vec<_>>()
        .join("\n")
}

pub fn commands(all: &[CommandSummary]) -> String {
    let row = |command: &CommandSummary| {
        let cells = [
            command.id.to_string(),
            command.state.to_string(),
            command
                .exit
                .as_ref()
                .map_or("-".into(), |exit| exit.exit_code.to_string()),
            since(Some(&command.started_at)),
            command.command.clone(),
        ];
        Row {
            style: Style::new(),
            cells,
        }
    };
    table(
        ["ID", "STATE", "STATUS", "AGE", "COMMAND"],
        all.iter().map(row),
    )
}

pub fn capabilities(levels: &[Capability]) -> String {
    let word = |flag| String::from(if flag { "yes" } else { "no" });
    let row = |it: &Capability| {
        let checkpoint = if it.checkpoint_restarts_workload {
            "restarts".into()
        } else {
            word(it.checkpoint)
        };
        let cells = [
            it.isolation.to_string(),
            word(it.available),
            word(it.hardware_isolated),
            checkpoint,
            it.reason.clone().unwrap_or_default(),
        ];
        Row {
            style: if it.available { GOOD } else { DOUBTFUL },
            cells,
        }
    };
    table(
        [
            "ISOLATION",
            "AVAILABLE",
            "HARDWARE",
            "CHECKPOINT",
            "WHY NOT",
        ],
        levels.iter().map(row),
    )
}

pub fn report(report: &Report) -> String {
    let mut rows = Vec::new();
    for check in &report.checks {
        let style = match check.verdict {
            Verdict::Ok => GOOD,
            Verdict::Warning => DOUBTFUL,
            Verdict::Failure => BAD,
        };
        rows.push(Row {
            style,
            cells: [
                check.name.into(),
                check.verdict.to_string(),
                check.detail.clone(),
            ],
        });
        if let Some(fix) = &check.fix {
            rows.push(Row {
                style,
                cells: [String::new(), String::new(), format!("fix: {fix}")],
            });
        }
    }
    let verdict = if report.ready {
        "This host is ready."
    } else {
        "This host is not ready."
    };
    format!(
        "{}\n\n{verdict}",
        table(["CHECK", "RESULT", "DETAIL"], rows)
    )
}
