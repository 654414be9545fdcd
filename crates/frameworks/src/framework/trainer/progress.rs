//! What a trainer's pod needs to report its progress: an address, a token, and the CAs to trust.

use serde_json::json;

use crate::extra::{Extra, ExtraKind, JobState, Stage};
use crate::job::Job;
use crate::options::Options;
use crate::pod::Pod;

const VOLUME: &str = "kubeflow-trainer-token";
const DIRECTORY: &str = "/var/run/secrets/kubeflow/trainer";
const CA_FILE: &str = "ca.crt";

/// The audience of the token with which the job's pods report.
pub fn audience(namespace: &str, job: &str) -> String {
    format!("trainer.kubeflow.org/v1alpha1/namespaces/{namespace}/trainjobs/{job}/status")
}

/// The path that they post to.
pub fn path(namespace: &str, job: &str) -> String {
    format!("/apis/{}", audience(namespace, job))
}

pub(super) fn configure(pod: &mut Pod, job: &Job, options: &Options) {
    let Some(server) = &options.progress_url else { return };
    pod.env("KUBEFLOW_TRAINER_SERVER_URL", server.clone() + &path(&job.namespace, &job.name));
    pod.env("KUBEFLOW_TRAINER_SERVER_CA_CERT", format!("{DIRECTORY}/{CA_FILE}"));
    pod.env("KUBEFLOW_TRAINER_SERVER_TOKEN", format!("{DIRECTORY}/token"));
    // A pod with a token must name its account, which only an optional admission plugin fills in.
    let spec = pod.spec();
    if spec["serviceAccountName"].is_null() && spec["serviceAccount"].is_null() {
        spec["serviceAccountName"] = "default".into();
    }
    let audience = audience(&job.namespace, &job.name);
    let sources = json!([
        {"serviceAccountToken": {"audience": audience, "expirationSeconds": 3600, "path": "token"}},
        // A job trains even while the webhook has no certificate.
        {"configMap": {"name": config_map_name(job), "optional": true}},
    ]);
    pod.volume(json!({"name": VOLUME, "projected": {"sources": sources}}));
    let mount = json!({"name": VOLUME, "mountPath": DIRECTORY, "readOnly": true});
    pod.containers().for_each(|mut container| container.add_mount(mount.clone()));
}

/// A finished job has none, or each rotation would rewrite one for every job that ever ran.
pub(super) fn config_map(job: &Job, state: &JobState) -> Option<Extra> {
    let ca = state.progress_ca.filter(|_| !matches!(state.stage, Stage::Finished { .. }))?;
    let body = json!({"data": {CA_FILE: ca}});
    // A pod that started before it would see the file only at the kubelet's next sync.
    Some(job.owned(ExtraKind::CONFIG_MAP, &config_map_name(job), body).required())
}

fn config_map_name(job: &Job) -> String {
    format!("{}-tls-config", job.name)
}
