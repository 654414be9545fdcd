//! Cuts a snapshot into ConfigMaps, and points a job at them.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use slipway_resources::code;
use utoipa::ToSchema;

/// The projected volume that has the parts as `part-00`, `part-01` and so on.
pub(super) const VOLUME: &str = "code-parts";

/// A job, and the ConfigMaps that hold its code.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = RunManifests)]
pub struct Manifests {
    #[schema(value_type = Object)]
    pub job: Value,
    /// Create them before the job.
    #[schema(value_type = Vec<Object>)]
    pub parts: Vec<Value>,
    pub warnings: Vec<String>,
}

impl Manifests {
    /// Gives the job new ConfigMaps that hold `archive`, which must be the code that it names.
    ///
    /// Their names come from `seed` alone, so a job shares none with an earlier one of its name.
    pub fn with_code(mut job: Value, archive: &[u8], seed: u64) -> Result<Self, String> {
        let digest = code::digest(archive);
        if code::digest_of(&job) != Some(&digest) {
            return Err(format!("The code has the digest {digest}, which is not the job's."));
        }
        let (mut names, mut parts, mut sources) = (Vec::new(), Vec::new(), Vec::new());
        for (index, bytes) in archive.chunks(code::PART_BYTES).enumerate() {
            let name = format!("slipway-code-{seed:016x}-{index}");
            let mut metadata = json!({"name": name, "labels": {code::PART_LABEL: "true"}});
            if let Some(namespace) = job["metadata"].get("namespace") {
                metadata["namespace"] = namespace.clone();
            }
            parts.push(json!({
                "apiVersion": "v1",
                "kind": "ConfigMap",
                "metadata": metadata,
                "immutable": true,
                "binaryData": {code::KEY: BASE64_STANDARD.encode(bytes)},
            }));
            let item = json!({"key": code::KEY, "path": format!("part-{index:02}")});
            sources.push(json!({"configMap": {"name": name, "items": [item]}}));
            names.push(name);
        }
        job["metadata"]["annotations"][code::PARTS] = names.join(",").into();
        if mount(&mut job, &sources) == 0 {
            return Err(format!("The job has {}, but no volume named {VOLUME}.", code::DIGEST));
        }
        Ok(Self { job, parts, warnings: Vec::new() })
    }
}

/// Sets the sources of [`VOLUME`] in every pod template, and counts those.
fn mount(value: &mut Value, sources: &[Value]) -> usize {
    match value {
        Value::Object(_) if value["name"] == VOLUME && value["projected"].is_object() => {
            value["projected"]["sources"] = sources.into();
            1
        }
        Value::Object(fields) => fields.values_mut().map(|field| mount(field, sources)).sum(),
        Value::Array(items) => items.iter_mut().map(|item| mount(item, sources)).sum(),
        _ => 0,
    }
}
