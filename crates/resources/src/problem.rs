//! What is wrong with a manifest, and where.

use std::collections::HashSet;
use std::fmt;

/// The limit for each severity. Broken input can have a million problems.
const MAX_PROBLEMS: usize = 500;
/// Longer field names are truncated, because each is copied into the paths of all its children.
const MAX_NAME_BYTES: usize = 512;
/// A message may quote a value of any length.
const MAX_MESSAGE_BYTES: usize = 1024;

/// The path to a field, shown as `spec.containers[0].image`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Path(Vec<Segment>);

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Segment {
    Field(String),
    Index(usize),
}

impl Path {
    pub fn of<'a>(fields: impl IntoIterator<Item = &'a str>) -> Self {
        Self(fields.into_iter().map(|name| Segment::Field(name.to_owned())).collect())
    }

    #[must_use]
    pub fn field(&self, name: &str) -> Self {
        self.then(Segment::Field(name[..name.floor_char_boundary(MAX_NAME_BYTES)].to_owned()))
    }

    #[must_use]
    pub fn index(&self, index: usize) -> Self {
        self.then(Segment::Index(index))
    }

    pub fn segments(&self) -> &[Segment] {
        &self.0
    }

    fn then(&self, segment: Segment) -> Self {
        self.0.iter().cloned().chain([segment]).collect()
    }
}

impl FromIterator<Segment> for Path {
    fn from_iter<I: IntoIterator<Item = Segment>>(segments: I) -> Self {
        Self(segments.into_iter().collect())
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, segment) in self.0.iter().enumerate() {
            match segment {
                Segment::Index(index) => write!(f, "[{index}]")?,
                Segment::Field(name) if name.contains(['.', '/']) => write!(f, "[{name}]")?,
                Segment::Field(name) if position == 0 => f.write_str(name)?,
                Segment::Field(name) => write!(f, ".{name}")?,
            }
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    /// The object is refused.
    Error,
    /// The object is accepted, but may not do what its author meant.
    Warning,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub severity: Severity,
    pub path: Path,
    pub message: String,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.path.0.is_empty() {
            f.write_str(&self.message)
        } else {
            write!(f, "{}: {}", self.path, self.message)
        }
    }
}

/// The problems of one object, in the order found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Problems {
    listed: Vec<Problem>,
    /// By severity.
    counts: [usize; 2],
}

impl Problems {
    pub fn error(&mut self, path: Path, message: impl Into<String>) {
        self.add(Severity::Error, || (path, message.into()));
    }

    pub fn warn(&mut self, path: Path, message: impl Into<String>) {
        self.add(Severity::Warning, || (path, message.into()));
    }

    /// `describe` is called only if the problem will be listed.
    pub(crate) fn add(&mut self, severity: Severity, describe: impl FnOnce() -> (Path, String)) {
        let count = &mut self.counts[severity as usize];
        let (path, message) = match *count {
            ..MAX_PROBLEMS => describe(),
            MAX_PROBLEMS => {
                (Path::default(), format!("only the first {MAX_PROBLEMS} such problems are listed"))
            }
            _ => return,
        };
        *count += 1;
        let message = crate::text::head(&message, MAX_MESSAGE_BYTES);
        self.listed.push(Problem { severity, path, message });
    }

    /// Adds another check's problems, except those at a field that already has an error.
    pub fn merge(&mut self, other: Self) {
        let refused: HashSet<Path> = self.errors().map(|problem| problem.path.clone()).collect();
        for Problem { severity, path, message } in other.listed {
            if !refused.contains(&path) {
                self.add(severity, || (path, message));
            }
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Problem> {
        self.listed.iter()
    }

    pub fn errors(&self) -> impl Iterator<Item = &Problem> {
        self.iter().filter(|problem| problem.severity == Severity::Error)
    }

    pub fn warnings(&self) -> impl Iterator<Item = &Problem> {
        self.iter().filter(|problem| problem.severity == Severity::Warning)
    }

    pub fn has_errors(&self) -> bool {
        self.errors().next().is_some()
    }

    /// All the errors in one line: the wording that the webhook and a job's status share.
    pub fn refusal(&self) -> String {
        self.errors().map(Problem::to_string).collect::<Vec<_>>().join("; ")
    }
}

/// The known name of which `typed` is most likely a misspelling.
pub fn near_miss<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    // Comparing costs the product of the lengths, and no real name is this long.
    const LONGEST: usize = 100;
    if typed.len() > LONGEST {
        return None;
    }
    let typed = typed.to_lowercase();
    let tolerance = (typed.len() / 3).clamp(1, 3);
    known
        .into_iter()
        .filter(|name| name.len() <= LONGEST)
        .map(|name| (strsim::damerau_levenshtein(&typed, &name.to_lowercase()), name))
        .filter(|(distance, _)| *distance <= tolerance)
        .min_by_key(|(distance, _)| *distance)
        .map(|(_, name)| name)
}

/// `; did you mean "x"?` to end a message with, or nothing.
pub fn suggestion<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    near_miss(typed, known).map(|name| format!("; did you mean {name:?}?")).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_read_as_kubernetes_writes_them() {
        let image = Path::of(["spec", "containers"]).index(0).field("image");
        assert_eq!(image.to_string(), "spec.containers[0].image");
        let annotation = Path::of(["metadata", "annotations", "slipway.dev/suspend"]);
        assert_eq!(annotation.to_string(), "metadata.annotations[slipway.dev/suspend]");
    }

    #[test]
    fn only_close_names_are_suggested() {
        assert_eq!(near_miss("Wroker", ["Master", "Worker"]), Some("Worker"));
        assert_eq!(near_miss("MASTER", ["Master", "Worker"]), Some("Master"));
        assert_eq!(near_miss("Launcher", ["Master", "Worker"]), None);
    }
}
