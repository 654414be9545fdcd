//! Reads YAML and JSON manifests, and records the line of every field.
//!
//! YAML is read in kubectl's dialect, so that a file means the same to both.

mod scalar;
mod text;
mod tree;

use serde_json::Value;

use self::tree::{Lines, Node};
use crate::problem::{Path, Problems, Segment, Severity};

/// The largest file that is read.
pub const MAX_FILE_BYTES: usize = 16 << 20;
/// The most objects in one file.
pub const MAX_DOCUMENTS: usize = 10_000;
/// The deepest nesting of mappings and lists.
pub const MAX_DEPTH: usize = 100;
/// The most values in one file, counting what anchors and aliases repeat.
pub const MAX_VALUES: usize = 1_000_000;

/// Why a file cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {message}")]
pub struct ReadError {
    /// Counts from 1.
    pub line: usize,
    pub message: String,
}

impl ReadError {
    fn new(line: usize, message: impl Into<String>) -> Self {
        Self { line, message: message.into() }
    }
}

/// One object from a file.
#[derive(Clone, Debug)]
pub struct Document {
    /// Always a JSON object.
    pub object: Value,
    lines: Lines,
}

impl Document {
    /// The line of a field, or of its nearest parent if it is absent.
    pub fn line_of(&self, path: &Path) -> usize {
        let mut lines = &self.lines;
        for segment in path.segments() {
            let Some(child) = lines.children.get(segment) else { break };
            lines = child;
        }
        lines.line
    }

    /// A warning for each key that is given twice.
    pub fn warnings(&self) -> Problems {
        let mut problems = Problems::default();
        find_duplicate_keys(&self.lines, &mut Vec::new(), &mut problems);
        problems
    }
}

fn find_duplicate_keys<'a>(lines: &'a Lines, path: &mut Vec<&'a Segment>, problems: &mut Problems) {
    if let Some(earlier) = lines.replaces {
        problems.add(Severity::Warning, || {
            let at = path.iter().fold(Path::default(), |at, segment| match segment {
                Segment::Field(name) => at.field(name),
                Segment::Index(index) => at.index(*index),
            });
            (at, format!("is given twice; this one replaces the one on line {earlier}"))
        });
    }
    for (segment, child) in &lines.children {
        path.push(segment);
        find_duplicate_keys(child, path, problems);
        path.pop();
    }
}

/// Reads every object in a YAML or JSON file. Empty documents are dropped and Lists are flattened.
pub fn read(bytes: &[u8]) -> Result<Vec<Document>, ReadError> {
    if bytes.len() > MAX_FILE_BYTES {
        let message = format!("the file is larger than {} MiB", MAX_FILE_BYTES >> 20);
        return Err(ReadError::new(1, message));
    }
    let text = text::decode(bytes)?;
    let mut allocations = tree::Allocations::default();
    let mut documents = Vec::new();
    for (lines_before, part) in text::split_json(&text) {
        let nodes = tree::parse(part, lines_before, &mut allocations);
        for node in nodes.map_err(|error| text::hint_no_break_space(error, &text))? {
            if !node.value.is_null() {
                collect(node, &mut documents)?;
            }
        }
    }
    Ok(documents)
}

fn collect(mut node: Node, documents: &mut Vec<Document>) -> Result<(), ReadError> {
    let line = node.lines.line;
    if !node.value.is_object() {
        return Err(ReadError::new(line, "expected a mapping with apiVersion and kind"));
    }
    let kind = node.value["kind"].as_str().unwrap_or_default();
    if kind == "List" || (kind.ends_with("List") && node.value["items"].is_array()) {
        let items = node.take("items").into_items()?;
        return items.into_iter().try_for_each(|item| collect(item, documents));
    }
    if documents.len() == MAX_DOCUMENTS {
        return Err(ReadError::new(line, format!("the file has over {MAX_DOCUMENTS} objects")));
    }
    documents.push(Document { object: node.value, lines: node.lines });
    Ok(())
}

#[cfg(test)]
mod tests;
