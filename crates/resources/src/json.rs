//! Reads the API server's objects one at a time, so that none can fail a list or a watch.

use std::borrow::Cow;
use std::fmt;
use std::ops::Deref;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::Resource;
use serde::de::{DeserializeOwned, Error, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

use crate::manifest::MAX_DEPTH;
use crate::problem::Path;
use crate::text;

/// serde_json's name for unparsed JSON. It takes any mapping with this key for that.
const RESERVED_KEY: &str = "$serde_json::private::RawValue";
/// So much of a path says where to look.
const NAMED_FIELDS: usize = 8;
const MAX_FAULT_BYTES: usize = 1024;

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
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for Lenient<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (json, cut) = prune(&deserializer.deserialize_newtype_struct(RESERVED_KEY, Unparsed)?);
        let (object, misfit) = match serde_json::from_str(&json) {
            Ok(object) => (object, None),
            Err(_) => salvage(&json).map_err(D::Error::custom)?,
        };
        Ok(Self { object, unreadable: cut.or(misfit).map(|it| text::head(&it, MAX_FAULT_BYTES)) })
    }
}

/// Takes an object's text as `RawValue` does, which would refuse one that has the reserved key.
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

/// The JSON without what is unsafe to build a tree from, and the first such thing.
fn prune(json: &str) -> (String, Option<String>) {
    let (mut kept, mut copied, mut fault) = (String::with_capacity(json.len()), 0, None);
    // The key of each open mapping or list. The object itself and a list's items have none.
    let mut open = Vec::<Option<&str>>::new();
    let (mut at, mut string, mut key) = (0, "", None);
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
                (copied, key) = (end, Some(string));
                fault.get_or_insert_with(|| describe(&open, "has a key that is reserved"));
            }
            b':' => key = Some(string),
            b',' => key = None,
            b'}' | b']' => drop(open.pop()),
            b'{' | b'[' => {
                // It is often half of an object, and any client may put any time in it.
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
                if !is_unwanted {
                    let why = || describe(&open, &format!("is nested more than {MAX_DEPTH} deep"));
                    fault.get_or_insert_with(why);
                }
            }
            _ => {}
        }
    }
    kept.push_str(&json[copied..]);
    (kept, fault)
}

/// Just past the closing quote, which valid JSON has.
fn end_of_string(json: &[u8], mut at: usize) -> usize {
    while json[at] != b'"' {
        at += if json[at] == b'\\' { 2 } else { 1 };
    }
    at + 1
}

fn describe(open: &[Option<&str>], fault: &str) -> String {
    let fields = open.iter().flatten().take(NAMED_FIELDS);
    format!("{}: {fault}", Path::of(fields.map(|key| &key[..key.floor_char_boundary(100)])))
}

/// Reads the top-level fields that fit, and says what was wrong with the first that did not.
fn salvage<T: DeserializeOwned>(json: &str) -> serde_json::Result<(T, Option<String>)> {
    let mut fields: Map<String, Value> = serde_json::from_str(json)?;
    let mut fault = None;
    loop {
        let error = match serde_path_to_error::deserialize(&fields) {
            Ok(object) => return Ok((object, fault)),
            Err(error) => error,
        };
        fault.get_or_insert_with(|| error.to_string());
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
