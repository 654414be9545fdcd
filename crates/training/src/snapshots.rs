//! Copies a job's code snapshot from its ConfigMaps to history.

use std::sync::Arc;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::core::ApiResource;
use serde::de::IgnoredAny;
use serde_json::json;
use slipway_frameworks::Code;
use slipway_messages::internal::CodePart;
use slipway_reconcile::{ApiError, Controller, Key, Meta};
use slipway_resources::code;
use slipway_resources::status::CodeState;

use crate::engine::Engine;
use crate::memory::CodeFailure;
use crate::observe::JobView;

/// How many snapshots are in memory, or in NATS and not in history yet. The others wait in etcd.
pub const MAX_IN_TRANSIT: usize = 8;

pub struct Snapshot {
    pub engine: Arc<Engine>,
    pub jobs: Arc<Controller<JobView>>,
    pub key: Key,
    pub uid: String,
    pub code: Code,
}

impl Snapshot {
    /// Returns once history has all of it, or the job is gone and NATS has.
    pub async fn send(self) -> Result<CodeState, CodeFailure> {
        let Self { engine, jobs, key, uid, .. } = &self;
        let _permit = engine.snapshots.acquire().await;
        let at = Timestamp::now();
        let unread = |error: ApiError| CodeFailure {
            at,
            why: format!("its ConfigMaps cannot be read: {error}"),
            is_transient: !matches!(error.code(), Some(400 | 403)),
        };
        let refused = |why| CodeFailure { at, why, is_transient: false };

        let resource = ApiResource::erase::<ConfigMap>(&());
        let api = engine.driver.kube.objects(&resource, &key.namespace);
        let mut parts = Vec::new();
        for name in &self.code.parts {
            let found = api.get(name).await.map_err(unread)?;
            parts.push(Part::read(name, found, uid).map_err(refused)?);
        }
        verify(&parts, &self.code.digest).map_err(refused)?;

        // A job that was applied as a manifest had no UID yet to put in its parts.
        let job = jobs.cache.resource();
        let owner =
            json!({"apiVersion": job.api_version, "kind": job.kind, "name": key.name, "uid": uid});
        for Part { meta, .. } in parts.iter().filter(|part| part.needs_owner) {
            let patch = json!({"metadata": {"ownerReferences": [owner]}});
            if let Err(error) = api.patch::<IgnoredAny>(meta, patch).await {
                tracing::warn!(job = %key, meta.name, %error, "a ConfigMap will outlive its job");
            }
        }
        if !engine.rules.keeps_history() {
            return Ok(CodeState::NotKept);
        }
        let count = parts.len() as u32;
        let messages = (0..).zip(parts).map(|(index, part)| CodePart {
            cluster: engine.driver.context.cluster_name().to_owned(),
            uid: uid.clone(),
            index,
            count,
            data: BASE64_STANDARD.encode(part.bytes),
        });
        let is_gone = || jobs.get(key).is_none_or(|job| job.meta.uid != *uid);
        engine.driver.reporter.deliver_code(messages.collect(), is_gone).await;
        Ok(CodeState::Stored)
    }
}

struct Part {
    meta: Meta,
    bytes: Vec<u8>,
    needs_owner: bool,
}

impl Part {
    fn read(name: &str, found: Option<ConfigMap>, job_uid: &str) -> Result<Self, String> {
        let problem = |what: &str| format!("the ConfigMap {name} {what}");
        let ConfigMap { metadata, binary_data, immutable, .. } =
            found.ok_or_else(|| problem("does not exist"))?;
        if immutable != Some(true) {
            return Err(problem("is not immutable"));
        }
        let bytes = binary_data.and_then(|mut data| data.remove(code::KEY)).map(|it| it.0);
        let bytes =
            bytes.filter(|it| (1..=code::PART_BYTES).contains(&it.len())).ok_or_else(|| {
                problem(&format!(
                    "needs 1 to {} bytes in binaryData.{}",
                    code::PART_BYTES,
                    code::KEY
                ))
            })?;
        let needs_owner = metadata.labels.is_some_and(|it| it.contains_key(code::PART_LABEL))
            && metadata.owner_references.iter().flatten().all(|owner| owner.uid != job_uid);
        let uid = metadata.uid.unwrap_or_default();
        Ok(Self {
            meta: Meta { name: name.to_owned(), uid, ..Meta::default() },
            bytes,
            needs_owner,
        })
    }
}

/// Whoever can state the digest has the bytes already, so a job cannot copy out what its author may
/// not read.
fn verify(parts: &[Part], digest: &str) -> Result<(), String> {
    let archive = Vec::from_iter(parts.iter().map(|part| &part.bytes[..])).concat();
    if archive.len() > code::MAX_BYTES {
        return Err(format!("it is larger than {} bytes", code::MAX_BYTES));
    }
    if code::digest(&archive) != digest {
        return Err(format!("its ConfigMaps do not have the digest in {}", code::DIGEST));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn part(object: Value) -> Result<Part, String> {
        Part::read("c", serde_json::from_value(object).unwrap(), "job")
    }

    #[test]
    fn only_immutable_parts_with_the_stated_digest_are_taken() {
        let good = || part(json!({"immutable": true, "binaryData": {"part": "YWI="}})).unwrap();
        assert_eq!(verify(&[good(), good()], &code::digest(b"abab")), Ok(()));
        assert!(verify(&[good()], &code::digest(b"abab")).is_err() && !good().needs_owner);
        let large = BASE64_STANDARD.encode(vec![0; code::PART_BYTES + 1]);
        for (object, words) in [
            (Value::Null, "c does not exist"),
            (json!({"binaryData": {"part": "YWI="}}), "not immutable"),
            (json!({"immutable": true, "data": {"part": "ab"}}), "binaryData.part"),
            (json!({"immutable": true, "binaryData": {"part": large}}), "binaryData.part"),
        ] {
            assert!(part(object).is_err_and(|why| why.contains(words)), "{words}");
        }
    }
}
