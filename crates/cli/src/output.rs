//! Tables, times, JSON and YAML.

use comfy_table::presets;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};
use slipway_client::Job;
use slipway_kinds::qualified_kind;

use crate::terminal;

const MAX_CELL_CHARACTERS: usize = 300;

/// The choices of `-o` where the default is a table.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Json,
    Yaml,
    /// The table, with more columns
    Wide,
}

impl Format {
    pub fn encoding(self) -> Option<Encoding> {
        match self {
            Self::Json => Some(Encoding::Json),
            Self::Yaml => Some(Encoding::Yaml),
            Self::Wide => None,
        }
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Encoding {
    Json,
    Yaml,
}

impl Encoding {
    pub fn print(self, value: &impl Serialize) -> anyhow::Result<()> {
        match self {
            Self::Json => terminal::print(&serde_json::to_string_pretty(value)?),
            Self::Yaml => print_yaml("", value),
        }
    }

    /// Prints one of several values: a line of JSON, or a YAML document.
    pub fn print_next(self, value: &impl Serialize) -> anyhow::Result<()> {
        match self {
            Self::Json => terminal::print(&serde_json::to_string(value)?),
            Self::Yaml => print_yaml("---\n", value),
        }
    }
}

fn print_yaml(start: &str, value: &impl Serialize) -> anyhow::Result<()> {
    let yaml = serde_saphyr::to_string(value)?;
    terminal::print(&format!("{start}{}", yaml.strip_suffix('\n').unwrap_or(&yaml)))
}

/// Kubernetes objects as one `v1` List.
pub fn list_of(objects: &[impl Serialize]) -> Value {
    json!({"apiVersion": "v1", "kind": "List", "items": objects})
}

/// Column names with their cells.
pub type Row = Vec<(&'static str, String)>;

/// A table in kubectl's style.
pub fn table<N: ToString>(rows: impl IntoIterator<Item = Vec<(N, String)>>) -> String {
    let mut table = comfy_table::Table::new();
    table.load_style(presets::NOTHING);
    for row in rows {
        if table.is_empty() {
            table.set_header(row.iter().map(|(name, _)| name.to_string()));
        }
        table.add_row(row.iter().map(|(_, text)| cell(text)));
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 3));
    }
    table.trim_fmt()
}

/// One line, never empty, so that a cell cannot look like another row or shift `awk`'s fields.
pub fn cell(text: &str) -> String {
    let mut line = text.split_whitespace().collect::<Vec<_>>().join(" ");
    if let Some((end, _)) = line.char_indices().nth(MAX_CELL_CHARACTERS) {
        line.replace_range(end.., "...");
    }
    if line.is_empty() { "-".to_owned() } else { terminal::escape(&line).into_owned() }
}

/// The table that `list` and `history` share.
pub fn job_table(jobs: &[Job], namespaces: bool, wide: bool) -> String {
    let now = Timestamp::now();
    table(jobs.iter().map(|job| {
        let mut row = Vec::from_iter(namespaces.then(|| ("NAMESPACE", job.namespace.clone())));
        row.extend([
            ("NAME", job.name.clone()),
            ("KIND", qualified_kind(job)),
            ("PHASE", job.phase.to_string()),
            ("REASON", job.reason.clone()),
            ("ACTIVE", job.pods.active.to_string()),
            ("RETRIES", job.retries.to_string()),
            ("DURATION", run_time(job).unwrap_or_default()),
            ("AGE", span(job.created_at, now)),
        ]);
        if wide {
            row.extend([("UID", job.uid.clone()), ("MESSAGE", job.message.clone())]);
        }
        row
    }))
}

/// How long the work of a job that has started ran, or has run so far.
pub fn run_time(job: &Job) -> Option<String> {
    job.run_seconds.map(|seconds| duration(seconds as i64))
}

/// The time between two instants.
pub fn span(from: Timestamp, to: Timestamp) -> String {
    duration(to.duration_since(from).as_secs().max(0))
}

/// A duration in its two largest units.
pub fn duration(seconds: i64) -> String {
    let (minutes, hours) = (seconds / 60, seconds / 3600);
    match seconds {
        ..60 => format!("{seconds}s"),
        60..3600 => format!("{minutes}m{}s", seconds % 60),
        3600..86_400 => format!("{hours}h{}m", minutes % 60),
        _ => format!("{}d{}h", hours / 24, hours % 24),
    }
}

/// UTC, in whole seconds.
pub fn time(instant: Timestamp) -> String {
    format!("{instant:.0}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_stays_on_its_row() {
        let rows = [("a", "one\ntwo\x1b"), ("größe", "")];
        let table = table(rows.map(|(a, b)| vec![("NAME", a.into()), ("NOTE", b.into())]));
        assert_eq!(table, "NAME    NOTE\na       one two\\u001b\ngröße   -");
    }

    #[test]
    fn spans_have_two_units() {
        let spans = [-5, 59, 60, 3725, 90_000]
            .map(|seconds| span(Timestamp::UNIX_EPOCH, Timestamp::from_second(seconds).unwrap()));
        assert_eq!(spans, ["0s", "59s", "1m0s", "1h2m", "1d1h"]);
    }
}
