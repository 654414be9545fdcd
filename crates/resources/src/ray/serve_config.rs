//! Parses `serveConfigV2`, which is YAML in a string. Ray validates the content, so only configs
//! that can never work are refused here.

use std::collections::HashSet;

use serde_json::Value;

use crate::manifest::{self, Document, ReadError};
use crate::problem::{Path, suggestion};

/// A cluster stores two configs in its annotations, whose total size Kubernetes limits to 256 KiB.
pub const MAX_BYTES: usize = 100 * 1024;

/// The config as the JSON that Ray accepts. An error's line number is relative to the config.
pub fn parse(text: &str) -> Result<Value, ReadError> {
    let refuse = |line, message: &str| Err(ReadError { line, message: message.to_owned() });
    if text.len() > MAX_BYTES {
        return refuse(1, &format!("the config is larger than {} KiB", MAX_BYTES >> 10));
    }
    let mut documents = manifest::read(text.as_bytes()).map_err(|mut error| {
        error.message = error.message.replace("apiVersion and kind", "applications");
        error
    })?;
    match &documents[..] {
        [] => refuse(1, "the config is empty; it needs applications"),
        [_, second, ..] => refuse(second.line_of(&Path::default()), "only one document is allowed"),
        [only] => check(only).map(|()| documents.remove(0).object),
    }
}

/// The name of an application in a config.
fn name_of(application: &Value) -> &str {
    application["name"].as_str().filter(|name| !name.is_empty()).unwrap_or("default")
}

fn check(config: &Document) -> Result<(), ReadError> {
    let refuse = |path: Path, message: String| {
        Err(ReadError { line: config.line_of(&path), message: format!("{path} {message}") })
    };
    let list = Path::of(["applications"]);
    let applications = config.object["applications"].as_array().filter(|all| !all.is_empty());
    let Some(applications) = applications else {
        return refuse(list, "must list at least one application".into());
    };
    let mut names = HashSet::new();
    let mut routes = HashSet::new();
    for (index, application) in applications.iter().enumerate() {
        let at = list.index(index);
        let Some(fields) = application.as_object() else {
            return refuse(at, "must be a mapping".into());
        };
        if !application["import_path"].is_string() {
            let hints = fields.keys().map(|key| suggestion(key, ["import_path"]));
            let hint = hints.max().filter(|_| !fields.contains_key("import_path"));
            return refuse(at, format!("needs an import_path{}", hint.unwrap_or_default()));
        }
        if !application["name"].is_null() && !application["name"].is_string() {
            return refuse(at.field("name"), "must be a string; put it in quotes".into());
        }
        if !names.insert(name_of(application)) {
            return refuse(at.field("name"), format!("repeats {:?}", name_of(application)));
        }
        if let Some(route) = application["route_prefix"].as_str().filter(|it| !routes.insert(*it)) {
            return refuse(at.field("route_prefix"), format!("repeats {route:?}"));
        }
    }
    Ok(())
}
