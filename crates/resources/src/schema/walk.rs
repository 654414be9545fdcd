//! Walks an object and its schema together.

use serde_json::{Map, Value};

use super::shape::{Fields, Shape};
use crate::problem::{Path, Problems, Severity, suggestion};
use crate::quantity::Quantity;

const MAX_QUOTED_CHARACTERS: usize = 40;

pub(super) fn check(shape: &Shape, object: &Value) -> Problems {
    let mut walk = Walk::default();
    walk.value(shape, object, &LazyPath::Top, Severity::Error);
    walk.problems
}

/// A path that costs no allocation until there is a problem to report.
enum LazyPath<'a> {
    Top,
    Field(&'a LazyPath<'a>, &'a str),
    Index(&'a LazyPath<'a>, usize),
}

impl LazyPath<'_> {
    fn path(&self) -> Path {
        match self {
            Self::Top => Path::default(),
            Self::Field(parent, name) => parent.path().field(name),
            Self::Index(parent, index) => parent.path().index(*index),
        }
    }
}

#[derive(Default)]
struct Walk {
    problems: Problems,
}

impl Walk {
    fn value(&mut self, shape: &Shape, value: &Value, at: &LazyPath, unknown: Severity) {
        match (shape, value) {
            (Shape::Kubernetes(shape, unknown), _) => {
                self.value(shape, value, at, *unknown);
                if shape.is_pod_spec() {
                    super::amounts::check(value, || at.path(), &mut self.problems);
                } else if shape.is_resources() {
                    super::amounts::check_resources(value, || at.path(), &mut self.problems);
                }
            }
            (Shape::Object(fields), Value::Object(map)) => self.object(fields, map, at, unknown),
            (Shape::Map(shape), Value::Object(map)) => {
                for (key, value) in map.iter().filter(|(_, value)| !value.is_null()) {
                    self.value(shape, value, &LazyPath::Field(at, key), unknown);
                }
            }
            (Shape::List(shape), Value::Array(items)) => {
                for (index, item) in items.iter().enumerate() {
                    self.value(shape, item, &LazyPath::Index(at, index), unknown);
                }
            }
            _ => {
                if let Some(message) = mismatch(shape, value) {
                    self.report(Severity::Error, at, || message);
                }
            }
        }
    }

    fn object(
        &mut self,
        fields: &Fields,
        map: &Map<String, Value>,
        at: &LazyPath,
        unknown: Severity,
    ) {
        for (name, value) in map.iter().filter(|(_, value)| !value.is_null()) {
            let at = LazyPath::Field(at, name);
            match fields.known.get(name) {
                Some(shape) => self.value(shape, value, &at, unknown),
                None => self.report(unknown, &at, || unknown_field(name, fields)),
            }
        }
        for name in fields.required.iter().filter(|name| map.get(*name).is_none_or(Value::is_null))
        {
            self.report(Severity::Error, &LazyPath::Field(at, name), || "is required".to_owned());
        }
    }

    fn report(&mut self, severity: Severity, at: &LazyPath, message: impl FnOnce() -> String) {
        self.problems.add(severity, || (at.path(), message()));
    }
}

/// Suggests a field of this object, or else one that lies a level further down: the two API groups
/// keep `backoffLimit` at different depths, and a wrong indent has the same effect.
fn unknown_field(name: &str, fields: &Fields) -> String {
    let parent = fields.known.iter().find(|(_, shape)| match shape {
        Shape::Object(inner) | Shape::Kubernetes(Shape::Object(inner), _) => {
            inner.known.contains_key(name)
        }
        _ => false,
    });
    let typo = suggestion(name, fields.known.keys().map(String::as_str));
    match parent {
        Some((parent, _)) if typo.is_empty() => {
            format!("unknown field; did you mean to put it under {parent:?}?")
        }
        _ => format!("unknown field{typo}"),
    }
}

/// The error for a value that does not match its shape. Matching collections are handled earlier.
fn mismatch(shape: &Shape, value: &Value) -> Option<String> {
    let (fits, expected) = match shape {
        Shape::Any | Shape::Kubernetes(..) => return None,
        Shape::Quantity => {
            let error = Quantity::from_json(value).err()?;
            return Some(format!("{} is not a quantity: {error}", describe(value)));
        }
        Shape::Integer(range) if value.is_i64() || value.is_u64() => {
            let fits = value.as_i64().is_some_and(|number| range.contains(&number));
            return (!fits).then(|| format!("must be from {} to {}", range.start(), range.end()));
        }
        Shape::String if value.is_number() || value.is_boolean() => {
            return Some(format!("must be a string, not {}; put it in quotes", describe(value)));
        }
        Shape::Boolean => (value.is_boolean(), "true or false"),
        Shape::Integer(_) => (false, "a whole number"),
        Shape::Number => (value.is_number(), "a number"),
        Shape::String => (value.is_string(), "a string"),
        Shape::IntOrString => (value.is_string() || value.is_i64(), "a whole number or a string"),
        Shape::Time => (
            value.as_str().is_some_and(|text| text.parse::<jiff::Timestamp>().is_ok()),
            "a time such as 2030-01-31T12:00:00Z",
        ),
        Shape::List(_) => (false, "a list"),
        Shape::Map(_) | Shape::Object(_) => (false, "a mapping"),
    };
    (!fits).then(|| format!("must be {expected}, not {}", describe(value)))
}

fn describe(value: &Value) -> String {
    match value {
        Value::Null => "empty".to_owned(),
        Value::Bool(boolean) => format!("the boolean {boolean}"),
        Value::Number(number) => format!("the number {number}"),
        Value::String(text) if text.chars().count() > MAX_QUOTED_CHARACTERS => {
            "a string".to_owned()
        }
        Value::String(text) => format!("the string {text:?}"),
        Value::Array(_) => "a list".to_owned(),
        Value::Object(_) => "a mapping".to_owned(),
    }
}
