//! `volumeClaimPolicies`: PersistentVolumeClaims that a job's pods share.

use std::collections::HashSet;

use serde_json::{Value, json};
use slipway_resources::json::items;
use slipway_resources::problem::Problems;

use super::runtime;
use crate::extra::{Extra, ExtraKind};
use crate::job::Job;
use crate::pod::Pod;
use crate::read::Field;

pub(super) const KIND: ExtraKind =
    ExtraKind::new("v1", "PersistentVolumeClaim", "persistentvolumeclaims");
const MAX_CLAIMS: usize = 50;

#[derive(Debug)]
pub(super) struct Claim {
    /// The template's name, which containers mount.
    volume: String,
    body: Value,
    outlives_job: bool,
}

pub(super) fn read(set: &Field) -> Vec<Claim> {
    let mut claims = Vec::new();
    for policy in set.get("volumeClaimPolicies").items() {
        let outlives_job = policy.value["retentionPolicy"]["whenDeleted"] == "Retain";
        claims.extend(items(&policy.value["templates"]).iter().map(|template| Claim {
            volume: template["metadata"]["name"].as_str().unwrap_or_default().to_owned(),
            body: json!({"metadata": template["metadata"], "spec": template["spec"]}),
            outlives_job,
        }));
    }
    claims
}

pub(super) fn check(runtime: &Field, problems: &mut Problems) {
    let policies = runtime.get("template").get("spec").get("volumeClaimPolicies");
    let mut names = HashSet::new();
    for policy in policies.items() {
        let retention = policy.get("retentionPolicy").get("whenDeleted");
        retention.choice(&[("Delete", ()), ("Retain", ())], problems);
        for field in policy.get("templates").items().map(|it| it.get("metadata").get("name")) {
            let Some(name) = field.required_text(problems) else { continue };
            let has_volume = |job: Field| {
                items(&runtime::pod_spec(&job).value["volumes"]).iter().any(|it| it["name"] == name)
            };
            if !names.insert(name) || runtime::jobs(runtime).any(has_volume) {
                field.refuse(problems, format!("{name:?} is already the name of a volume"));
            }
        }
    }
    if names.len() > MAX_CLAIMS {
        policies.refuse(problems, format!("has more than {MAX_CLAIMS} claims"));
    }
}

impl Claim {
    fn name(&self, job: &Job) -> String {
        format!("{}-{}", self.volume, job.name)
    }

    pub fn mount(&self, pod: &mut Pod, job: &Job) {
        let is_ours = |mount: &Value| mount["name"] == *self.volume;
        if pod.all_containers().any(|it| items(&it.0["volumeMounts"]).iter().any(is_ours)) {
            let source = json!({"claimName": self.name(job)});
            pod.volume(json!({"name": self.volume, "persistentVolumeClaim": source}));
        }
    }

    pub fn object(&self, job: &Job) -> Extra {
        let make = if self.outlives_job { Job::shared } else { Job::owned };
        make(job, KIND, &self.name(job), self.body.clone()).required()
    }
}
