//! The batch Job or JobSet through which the operator that started a job runs its program.

use serde::Deserialize;
use serde_json::Value;
use slipway_frameworks::ExtraKind;
use slipway_reconcile::{Meta, RawObject};
use slipway_resources::json::items;
use slipway_resources::kinds::{Group, JobKind};
use slipway_resources::lifecycle::Phase;
use slipway_resources::training::trainer::ReplicatedJobStatus;

#[derive(Clone, Debug)]
pub struct Runner {
    pub kind: ExtraKind,
    pub meta: Meta,
    pub suspended: bool,
    /// Once it has ended: how, and its own words on why.
    pub outcome: Option<(Phase, String)>,
    pub jobs_status: Vec<ReplicatedJobStatus>,
}

impl Runner {
    /// Its kind and name, if this kind's upstream operator makes one.
    pub fn of_job(kind: &JobKind, job: &str) -> Option<(ExtraKind, String)> {
        match kind.group {
            Group::Kubeflow | Group::KubeDl => None,
            Group::MpiOperator => {
                Some((ExtraKind::new("batch/v1", "Job", "jobs"), format!("{job}-launcher")))
            }
            Group::Trainer => Some((
                ExtraKind::new("jobset.x-k8s.io/v1alpha2", "JobSet", "jobsets"),
                job.to_owned(),
            )),
        }
    }

    pub fn read(kind: ExtraKind, raw: &RawObject<Value, Value>) -> Self {
        let outcome = |condition: &Value| {
            let phase =
                match condition["type"].as_str().filter(|_| condition["status"] == "True")? {
                    "Complete" | "Completed" => Phase::Succeeded,
                    "Failed" => Phase::Failed,
                    _ => return None,
                };
            Some((phase, condition["message"].as_str().unwrap_or_default().to_owned()))
        };
        Self {
            kind,
            meta: raw.meta(),
            suspended: raw.spec["suspend"] == true,
            outcome: items(&raw.status["conditions"]).iter().find_map(outcome),
            jobs_status: Vec::deserialize(&raw.status["replicatedJobsStatus"]).unwrap_or_default(),
        }
    }
}
