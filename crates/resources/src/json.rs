//! Lenient JSON parsing, so that one bad object cannot fail a whole list or watch.

use std::borrow::Cow;
use std::fmt;
use std::ops::Deref;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::Resource;
use serde::de::{DeserializeOwned, Error, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

use crate::manifest::MAX_DEPTH;
use crate::problem::Path;
use crate::text;

/// serde_json's marker for `RawValue`. It treats any object with this key as unparsed JSON.
const RESERVED_KEY: &str = "$serde_json::private::RawValue";
/// An error's path is truncated to this many fields.
const MAX_PATH_FIELDS: usize = 8;
const MAX_PROBLEM_BYTES: usize = 1024;

/// The items of a list, or none if `list` is anything else.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Appends to a list, which it creates if there is none.
pub fn push(list: &mut Value, item: Value) {
    match list.as_array_mut() {
        Some(items) => items.push(item),
        None => *list = Value::Array(vec![item]),
    }
}

/// For `skip_serializing_if`: leaves out `None`, zero and what is empty, like Go's `omitempty`.
pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Removes the null fields of every object in `value`, as the API server does when it stores one.
pub fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

/// As much of an object as can be read, without `managedFields`.
///
/// What is nested too deep becomes null. A top-level field that does not fit its type, such as
/// `status`, is left out.
#[derive(Clone, Debug, Default)]
pub struct Lenient<T> {
    pub object: T,
    /// Which field is missing, and why. It may quote the object, so it is not for logs.
    pub unreadable: Option<String>,
    /// The latest time in `managedFields`: when the API server last stored a change to one of its
    /// fields, in whole seconds, rounded down.
    pub modified_at: Option<Timestamp>,
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for Lenient<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (json, pruned, modified_at) =
            prune(&deserializer.deserialize_newtype_struct(RESERVED_KEY, Unparsed)?);
        let (object, type_error) = match serde_json::from_str(&json) {
            Ok(object) => (object, None),
            Err(_) => parse_valid_fields(&json).map_err(D::Error::custom)?,
        };
        let unreadable = pruned.or(type_error).map(|it| text::head(&it, MAX_PROBLEM_BYTES));
        Ok(Self { object, unreadable, modified_at })
    }
}

/// Captures an object's text as `RawValue` does, but also accepts one that has the reserved key.
struct Unparsed;

impl<'de> Visitor<'de> for Unparsed {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<String, A::Error> {
        Ok(map.next_entry::<IgnoredAny, String>()?.unwrap_or_default().1)
    }
}

/// Removes `managedFields`, excessive nesting and the reserved key. Also returns the first problem,
/// and the latest time in `managedFields`.
fn prune(json: &str) -> (String, Option<String>, Option<Timestamp>) {
    let mut kept = String::with_capacity(json.len());
    let mut copied = 0;
    let mut problem = None;
    let mut modified_at = None;
    // The key of each open mapping or list. The object itself and a list's items have none.
    let mut open = Vec::<Option<&str>>::new();
    let mut at = 0;
    let mut string = "";
    let mut key = None;
    while let Some(byte) = json.as_bytes().get(at) {
        let start = at;
        at += 1;
        match byte {
            b'"' => {
                at = end_of_string(json.as_bytes(), at);
                string = &json[start + 1..at - 1];
            }
            b':' if string == RESERVED_KEY => {
                let end = json[..start].trim_end().len() - 1;
                kept.extend([&json[copied..end], "_"]);
                copied = end;
                key = Some(string);
                problem.get_or_insert_with(|| describe(&open, "has a key that is reserved"));
            }
            b':' => key = Some(string),
            b',' => key = None,
            b'}' | b']' => drop(open.pop()),
            b'{' | b'[' => {
                // `managedFields` is often half of an object, and may hold unparsable timestamps.
                let is_unwanted = key == Some("managedFields") && open == [None, Some("metadata")];
                if !is_unwanted && open.len() < MAX_DEPTH {
                    open.push(key.take());
                    continue;
                }
                let mut skipped = serde_json::Deserializer::from_str(&json[start..]).into_iter();
                let _: Option<Result<IgnoredAny, _>> = skipped.next();
                kept.extend([&json[copied..start], "null"]);
                at = start + skipped.byte_offset();
                copied = at;
                if is_unwanted {
                    modified_at = latest_time(&json[start..at]);
                } else {
                    let why = || describe(&open, &format!("is nested more than {MAX_DEPTH} deep"));
                    problem.get_or_insert_with(why);
                }
            }
            _ => {}
        }
    }
    kept.push_str(&json[copied..]);
    (kept, problem, modified_at)
}

fn latest_time(managed_fields: &str) -> Option<Timestamp> {
    #[derive(Deserialize)]
    struct Entry {
        time: Option<Timestamp>,
    }
    let entries: Vec<Entry> = serde_json::from_str(managed_fields).ok()?;
    entries.into_iter().filter_map(|entry| entry.time).max()
}

/// Just past the closing quote, which valid JSON has.
fn end_of_string(json: &[u8], mut at: usize) -> usize {
    while json[at] != b'"' {
        at += if json[at] == b'\\' { 2 } else { 1 };
    }
    at + 1
}

fn describe(open: &[Option<&str>], problem: &str) -> String {
    let fields = open.iter().flatten().take(MAX_PATH_FIELDS);
    format!("{}: {problem}", Path::of(fields.map(|key| &key[..key.floor_char_boundary(100)])))
}

/// Parses the top-level fields that match their types, and returns the first error too.
fn parse_valid_fields<T: DeserializeOwned>(json: &str) -> serde_json::Result<(T, Option<String>)> {
    let mut fields: Map<String, Value> = serde_json::from_str(json)?;
    let mut problem = None;
    loop {
        let error = match serde_path_to_error::deserialize(&fields) {
            Ok(object) => return Ok((object, problem)),
            Err(error) => error,
        };
        problem.get_or_insert_with(|| error.to_string());
        match error.path().iter().next() {
            Some(serde_path_to_error::Segment::Map { key }) if fields.remove(key).is_some() => {}
            _ => return Err(error.into_inner()),
        }
    }
}

impl<T> Deref for Lenient<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.object
    }
}

impl<K: Resource> Resource for Lenient<K> {
    type DynamicType = K::DynamicType;
    type Scope = K::Scope;

    fn kind(kind: &K::DynamicType) -> Cow<'_, str> {
        K::kind(kind)
    }

    fn group(kind: &K::DynamicType) -> Cow<'_, str> {
        K::group(kind)
    }

    fn version(kind: &K::DynamicType) -> Cow<'_, str> {
        K::version(kind)
    }

    fn plural(kind: &K::DynamicType) -> Cow<'_, str> {
        K::plural(kind)
    }

    fn meta(&self) -> &ObjectMeta {
        self.object.meta()
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.object.meta_mut()
    }
}

#[cfg(test)]
#[path = "json_tests.rs"]
mod tests;
