//! The `ray start` command.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};
use slipway_resources::quantity::Quantity;

use crate::json::items;

pub type Params = BTreeMap<String, String>;

/// These flags take `true` or `false` as a value. Other boolean flags are either present or absent.
const VALUED_SWITCHES: &[&str] = &["log-color", "include-dashboard", "include-log-monitor"];
const ACCELERATORS: &[(&str, &str)] =
    &[("aws.amazon.com/neuroncore", "neuron_cores"), ("google.com/tpu", "TPU")];
const OPEN_FILES: &str = "ulimit -n ${RAY_START_ULIMIT_OPEN_FILES:-65536}";

pub fn port(params: &Params, flag: &str, default: u16) -> u16 {
    params.get(flag).and_then(|port| port.parse().ok()).unwrap_or(default)
}

pub fn default(params: &mut Params, flag: &str, value: impl ToString) {
    params.entry(flag.to_owned()).or_insert_with(|| value.to_string());
}

pub fn is_gpu(resource: &str) -> bool {
    let profile = resource.strip_prefix("nvidia.com/mig-");
    resource.ends_with("gpu") || profile.is_some_and(|it| it.contains("g.") && it.ends_with("gb"))
}

/// Sets the flags for a group's `resources` and `labels`, which override its `rayStartParams`.
pub fn apply_group(params: &mut Params, resources: &Params, labels: &Params) {
    let mut custom = Map::new();
    for (name, amount) in resources {
        let Ok(amount) = Quantity::parse(amount) else { continue };
        let flag = match &*name.to_lowercase() {
            "cpu" => "num-cpus",
            "memory" => "memory",
            name if is_gpu(name) => "num-gpus",
            _ => {
                custom.insert(name.clone(), json!(amount.nanos() as f64 / 1e9));
                continue;
            }
        };
        params.insert(flag.to_owned(), amount.ceil().to_string());
    }
    if !custom.is_empty() {
        params.insert("resources".into(), quoted(custom));
    }
    if !labels.is_empty() {
        let pairs = Vec::from_iter(labels.iter().map(|(key, value)| format!("{key}={value}")));
        params.insert("labels".into(), pairs.join(","));
    }
}

/// Sets the resource flags that the user has not, from the container's limits.
pub fn apply_limits(params: &mut Params, container: &Value) {
    let limits = &container["resources"]["limits"];
    let requests = &container["resources"]["requests"];
    let amount = |value| Quantity::from_json(value).ok().map(Quantity::ceil).filter(|it| *it > 0);
    let mut named = limits.as_object().into_iter().flatten();
    let gpus = named.find_map(|(name, limit)| amount(limit).filter(|_| is_gpu(name)));
    let cpus = amount(&limits["cpu"]).or(amount(&requests["cpu"]));
    let memory = amount(&limits["memory"]);
    for (flag, count) in [("num-cpus", cpus), ("memory", memory), ("num-gpus", gpus)] {
        count.into_iter().for_each(|count| default(params, flag, count));
    }
    let found = ACCELERATORS.iter().find_map(|(key, name)| Some((*name, amount(&limits[key])?)));
    let Some((name, count)) = found else { return };
    let given = params.get("resources").map_or("{}", |text| text.trim_matches(['\'', '"', '`']));
    // A value that is not plain JSON is left alone, because it may rely on shell expansion.
    if let Ok(mut custom) = serde_json::from_str::<Map<String, Value>>(given) {
        custom.entry(name).or_insert(count.into());
        params.insert("resources".into(), quoted(custom));
    }
}

fn quoted(resources: Map<String, Value>) -> String {
    format!("'{}'", Value::from(resources).to_string().replace('\'', r"'\''"))
}

/// Values are not quoted, since manifests rely on the shell to expand them.
pub fn line(is_head: bool, params: &Params) -> String {
    let flags = params.iter().filter_map(|(flag, value)| {
        let is_switch = !VALUED_SWITCHES.contains(&flag.as_str());
        match &*value.to_lowercase() {
            "true" if is_switch => Some(format!(" --{flag}")),
            "false" if is_switch => None,
            _ => Some(format!(" --{flag}={value}")),
        }
    });
    format!("ray start{}{}", if is_head { " --head" } else { "" }, String::from_iter(flags))
}

/// Makes the container run `line`, after its own command has succeeded.
pub fn set_command(container: &mut Value, line: &str) {
    let words = items(&container["command"]).iter().chain(items(&container["args"]));
    let own = Vec::from_iter(words.filter_map(Value::as_str)).join(" ");
    let script = match own.trim() {
        own if own.contains("ray start") => return,
        "" => format!("{OPEN_FILES}; {line}"),
        own => format!("{own} && {{ {OPEN_FILES}; exec {line}; }}"),
    };
    crate::json::extend(container, bash(&script));
}

pub fn bash(script: &str) -> Value {
    json!({"command": ["/bin/bash", "-c", "--"], "args": [script]})
}
