//! External work: what Slipway queues but does not run, such as a batch Job or a Deployment. Users
//! see it as its top owner, and only [`Kind::Workload`]'s objects say how it stands.

use std::borrow::Cow;
use std::fmt;

use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use serde::Deserialize;
use slipway_messages::rest::Job;
use slipway_resources::workload::{POD_GROUP_LABEL, Subject, WorkloadRecord};

use crate::{Kind, group_of};

/// Why no command or route creates a Workload.
pub const NOT_SUBMITTED: &str = "Slipway makes Workloads by itself; create the Job or the pods";
const MAX_NAME_BYTES: usize = 253;

/// A kind that the registry lacks, named as for kubectl: `Job`, `jobs` or `job.batch`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExternalKind {
    /// In lower case, singular or plural.
    name: String,
    pub group: Option<String>,
}

impl ExternalKind {
    /// `None` if the text could name no kind, or has the name of one in the registry.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.to_ascii_lowercase();
        let (name, group) = text.split_once('.').map_or((&*text, None), |(a, b)| (a, Some(b)));
        let is_name = text.len() <= MAX_NAME_BYTES
            && name.starts_with(|c: char| c.is_ascii_alphabetic())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
        let kind = Self { name: name.to_owned(), group: group.map(str::to_owned) };
        (is_name && !Kind::all().any(|known| kind.has_name(known.name()))).then_some(kind)
    }

    /// What the kind may be called, in lower case. Only the API server knows a kind's plural.
    pub fn singulars(&self) -> Vec<String> {
        let stem =
            |plural, singular| Some(format!("{}{singular}", self.name.strip_suffix(plural)?));
        [stem("", ""), stem("s", ""), stem("es", ""), stem("ies", "y")]
            .into_iter()
            .flatten()
            .collect()
    }

    pub fn matches(&self, job: &Job) -> bool {
        self.has_name(&job.kind)
            && self.group.as_ref().is_none_or(|group| group == group_of(&job.api_version))
    }

    fn has_name(&self, kind: &str) -> bool {
        self.singulars().iter().any(|name| name.eq_ignore_ascii_case(kind))
    }
}

impl fmt::Display for ExternalKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        self.group.iter().try_for_each(|group| write!(f, ".{group}"))
    }
}

/// What a user may ask Slipway to do to work that it runs.
#[derive(Clone, Copy, Debug)]
pub enum Change {
    Delete,
    Suspend(bool),
    Rerun,
}

/// The top owner that `job` is.
pub fn subject(job: &Job) -> Subject {
    let Job { api_version, kind, name, uid, .. } = job.clone();
    Subject { api_version, kind, name, uid }
}

/// The top owner's resource, with a guess at its plural. A pod group has none.
pub fn resource(job: &Job) -> Option<ApiResource> {
    let version = job.api_version.rsplit('/').next().unwrap_or_default();
    let kind = GroupVersionKind::gvk(group_of(&job.api_version), version, &job.kind);
    (!subject(job).is_pod_group()).then(|| ApiResource::from_gvk(&kind))
}

/// The names of a Workload's oldest pods.
pub fn pod_names(workload: &DynamicObject) -> Vec<String> {
    let names = Vec::deserialize(&workload.data["status"]["slipway"]["podNames"]);
    names.unwrap_or_default().into_iter().take(WorkloadRecord::MAX_POD_NAMES).collect()
}

/// Whether it runs to an end, as a Job does and a Deployment does not.
pub fn can_succeed(job: &Job) -> bool {
    let subject = subject(job);
    subject.is_pod() || subject.is_pod_group() || has_suspend_field(job)
}

fn has_suspend_field(job: &Job) -> bool {
    matches!(
        (group_of(&job.api_version), &*job.kind),
        ("batch", "Job") | ("jobset.x-k8s.io", "JobSet")
    )
}

/// Refuses a change, and gives the kubectl command that makes it.
pub fn refusal(job: &Job, change: Change) -> String {
    let named = format!("{}/{}", crate::qualified_kind(job).to_lowercase(), job.name);
    let object = shell_word(&named);
    let is_group = subject(job).is_pod_group();
    let can_scale = group_of(&job.api_version) == "apps" && job.kind != "DaemonSet";
    let command = match change {
        Change::Rerun => "create -f FILE".to_owned(),
        Change::Suspend(to) if has_suspend_field(job) => {
            format!(r#"patch {object} --type=merge -p '{{"spec":{{"suspend":{to}}}}}'"#)
        }
        Change::Suspend(to) if can_scale => {
            format!("scale {object} --replicas={}", if to { "0" } else { "N" })
        }
        Change::Suspend(_) if is_group || subject(job).is_pod() => {
            return format!("{named} has no suspended state: pods can only be deleted.");
        }
        Change::Suspend(_) => format!("edit {object}"),
        Change::Delete if is_group => {
            format!("delete pods -l {}", shell_word(&format!("{POD_GROUP_LABEL}={}", job.name)))
        }
        Change::Delete => format!("delete {object}"),
    };
    format!("Slipway only queues {named}. Use `kubectl -n {} {command}`.", job.namespace)
}

/// An owner reference can hold any text, and the command is there to be pasted.
fn shell_word(text: &str) -> Cow<'_, str> {
    match text.chars().all(|c| c.is_ascii_alphanumeric() || "-./=_".contains(c)) {
        true => text.into(),
        false => format!("'{}'", text.replace('\'', r"'\''")).into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(api_version: &str, kind: &str, name: &str) -> Job {
        let [api_version, kind, name, namespace] = [api_version, kind, name, "a"].map(Into::into);
        Job { api_version, kind, name, namespace, ..Job::default() }
    }

    #[test]
    fn a_kind_is_named_as_for_kubectl() {
        let names = |text, job: &Job| ExternalKind::parse(text).unwrap().matches(job);
        let (batch, volcano) = (job("batch/v1", "Job", ""), job("batch.volcano.sh/v1", "Job", ""));
        assert!(["Job", "jobs", "JOB.batch"].iter().all(|text| names(text, &batch)));
        assert!(names("job", &volcano) && !names("job.batch", &volcano));
        assert!(names("pods", &job("v1", "Pod", "")) && !names("pod.v1", &job("v1", "Pod", "")));
        for text in ["", "(", ".batch", "pytorchjobs.example.com"] {
            assert_eq!(ExternalKind::parse(text), None);
        }
    }

    #[test]
    fn a_refusal_has_the_command_to_paste() {
        let group = job("slipway.dev/v1alpha1", "PodGroup", "g");
        for (job, change, command) in [
            (job("v1", "Pod", "p"), Change::Delete, "delete pod/p"),
            (job("x.io/v1", "Y", "a'; b"), Change::Delete, r"delete 'y.x.io/a'\''; b'"),
            (group, Change::Delete, "delete pods -l kueue.x-k8s.io/pod-group-name=g"),
            (
                job("batch/v1", "Job", "j"),
                Change::Suspend(true),
                r#"patch job.batch/j --type=merge -p '{"spec":{"suspend":true}}'"#,
            ),
        ] {
            let refusal = refusal(&job, change);
            assert!(refusal.ends_with(&format!("`kubectl -n a {command}`.")), "{refusal}");
        }
    }
}
