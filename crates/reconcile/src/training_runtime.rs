//! Reads the runtime that a TrainJob names, for its reconciler and for the webhook.

use serde::de::IgnoredAny;
use serde_json::Value;
use slipway_resources::training::trainer::RuntimeKind;

use crate::{Kube, RawObject};

#[derive(Debug, thiserror::Error)]
pub enum RuntimeError {
    #[error("there is no {0}")]
    NotFound(String),
    #[error("{0} cannot be read: {1}")]
    Unreadable(String, String),
}

/// The runtime's `spec` as JSON text, or `None` if the object names none. The read is uncached, since
/// a runtime is often edited just before a job is made from it.
pub async fn read_runtime(
    kube: &Kube,
    namespace: &str,
    job: &Value,
) -> Result<Option<String>, RuntimeError> {
    let Some((kind, name)) = RuntimeKind::referred_to_by(job) else { return Ok(None) };
    let namespace = if kind == RuntimeKind::Cluster { "" } else { namespace };
    let what = || format!("{} {name}", kind.name());
    let resource = kind.resource();
    let found = kube.objects(&resource, namespace).get::<RawObject<Value, IgnoredAny>>(name).await;
    let found = found.map_err(|error| RuntimeError::Unreadable(what(), error.to_string()))?;
    let runtime = found.ok_or_else(|| RuntimeError::NotFound(what()))?;
    match runtime.meta().unreadable {
        Some(why) => Err(RuntimeError::Unreadable(what(), why.into())),
        None => Ok(Some(runtime.spec.to_string())),
    }
}
