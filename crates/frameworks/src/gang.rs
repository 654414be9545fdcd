//! PodGroups, which have a gang scheduler place a job's pods together or not at all.

use serde_json::{Map, Value, json};
use slipway_resources::kinds::Group;

use crate::extra::{Extra, ExtraKind, JobState, Stage, without_nulls};
use crate::framework::Purpose;
use crate::job::{Job, Role, sum_requests};
use crate::options::Options;
use crate::pod::Pod;

const VOLCANO: ExtraKind = pod_group("scheduling.volcano.sh/v1beta1");
const PLUGINS: ExtraKind = pod_group("scheduling.x-k8s.io/v1alpha1");
/// The API that scheduler-plugins had when KubeDL added `kube-coscheduler`.
const OLD_PLUGINS: ExtraKind = pod_group("scheduling.sigs.k8s.io/v1alpha1");

const fn pod_group(api_version: &'static str) -> ExtraKind {
    ExtraKind::new(api_version, "PodGroup", "podgroups")
}

/// A PodGroup that a job asks for itself, whatever the operator's setting.
#[derive(Debug)]
pub(crate) struct Gang {
    pub volcano: bool,
    /// The fields of its spec, apart from its size.
    pub spec: Value,
}

impl Job {
    pub(crate) fn pod_group_kind(&self, options: &Options) -> Option<ExtraKind> {
        if let Some(gang) = self.adapter.gang() {
            return Some(if gang.volcano { VOLCANO } else { PLUGINS });
        }
        Some(match options.gang_scheduler.as_deref()? {
            "volcano" => VOLCANO,
            "kube-coscheduler" if self.is_kubedl() => OLD_PLUGINS,
            _ => PLUGINS,
        })
    }

    pub(crate) fn uses_volcano(&self, options: &Options) -> bool {
        self.pod_group_kind(options) == Some(VOLCANO)
    }

    /// A TrainJob's gang is its trainers, so a server that they wait for is scheduled by itself. MPI's
    /// workers, the role `node`, are the trainers.
    fn joins_gang(&self, role: &Role) -> bool {
        let is_awaited =
            || self.roles.iter().flat_map(|it| &it.after).any(|it| it.role == role.name);
        match role.purpose {
            Purpose::Step => false,
            Purpose::Serves if self.kind.group == Group::Trainer => {
                role.name == "node" || !is_awaited()
            }
            _ => true,
        }
    }

    pub(crate) fn join_gang(&self, pod: &mut Pod, role: &Role, options: &Options) {
        let kind = self.pod_group_kind(options).filter(|_| self.joins_gang(role));
        let Some(kind) = kind else { return };
        let group = self.pod_group_name(role);
        if kind == OLD_PLUGINS {
            let key = "pod-group.scheduling.sigs.k8s.io";
            pod.label(key, &group);
            pod.label(&format!("{key}/name"), &group);
            pod.label(&format!("{key}/min-available"), &role.replicas.to_string());
            return;
        }
        if kind == VOLCANO {
            pod.annotate("scheduling.k8s.io/group-name", &group);
            pod.annotate("volcano.sh/task-spec", &role.lower_name);
        } else {
            pod.label("scheduling.x-k8s.io/pod-group", &group);
        }
        let scheduler = &mut pod.spec()["schedulerName"];
        let configured = options.gang_scheduler.as_deref().filter(|name| *name != "volcano");
        if let Some(name) = if kind == VOLCANO { Some("volcano") } else { configured }
            && scheduler.as_str().is_none_or(str::is_empty)
        {
            *scheduler = name.into();
        }
    }

    pub(crate) fn pod_groups(&self, state: &JobState, options: &Options) -> Vec<Extra> {
        let Some(kind) = self.pod_group_kind(options) else { return Vec::new() };
        if state.stage != Stage::Active {
            return Vec::new();
        }
        let members = self.roles.iter().filter_map(|role| {
            state.pods.get(role.name.as_str()).filter(|n| **n > 0).map(|count| (role, *count))
        });
        if self.is_kubedl() {
            return members.map(|(role, count)| self.role_group(kind, role, count)).collect();
        }
        // A role that starts after another is left out, or the gang would never be complete.
        let joins = |role: &Role| self.joins_gang(role);
        let is_first =
            |role: &Role| !role.after.iter().filter_map(|it| self.role(&it.role)).any(joins);
        let first = members.filter(|(role, _)| joins(role) && is_first(role));
        vec![self.job_group(kind, first.collect())]
    }

    fn pod_group_name(&self, role: &Role) -> String {
        if self.is_kubedl() {
            format!("{}-{}", self.name, role.lower_name)
        } else {
            self.name.clone()
        }
    }

    /// KubeDL starts roles in turn, so each is a gang of its own.
    fn role_group(&self, kind: ExtraKind, role: &Role, count: u32) -> Extra {
        let labels = json!({"kubedl.io/gang-job-name": self.name, "replica-type": role.lower_name});
        let spec = self.group_spec(kind, count, json!(sum_requests([(role, count)])));
        let body = json!({"metadata": {"labels": labels}, "spec": spec});
        self.owned(kind, &self.pod_group_name(role), body).required()
    }

    fn job_group(&self, kind: ExtraKind, mut members: Vec<(&Role, u32)>) -> Extra {
        let scheduling = &self.policy.scheduling;
        let total: u32 = members.iter().map(|(_, count)| count).sum();
        let size = scheduling.min_available.map_or(total, |wanted| wanted.min(total));
        let mut left = size;
        for (_, count) in &mut members {
            *count = (*count).min(left);
            left -= *count;
        }
        let resources = scheduling.min_resources.clone();
        let resources = resources.unwrap_or_else(|| json!(sum_requests(members)));
        let mut body = json!({"spec": self.group_spec(kind, size, resources)});
        if kind == VOLCANO {
            let copied = self.annotations.iter().filter(|(key, _)| !key.starts_with("kubectl."));
            let copied: Map<String, Value> = copied.map(|(k, v)| (k.clone(), json!(v))).collect();
            body["metadata"]["annotations"] = copied.into();
        }
        Extra { admits_pods: kind == VOLCANO, ..self.owned(kind, &self.name, body).required() }
    }

    fn group_spec(&self, kind: ExtraKind, size: u32, resources: Value) -> Value {
        let scheduling = &self.policy.scheduling;
        let mut spec = json!({"minMember": size, "minResources": resources});
        if let Some(gang) = self.adapter.gang() {
            gang.spec.as_object().into_iter().flatten().for_each(|(k, v)| spec[k] = v.clone());
        } else if kind == VOLCANO {
            spec["queue"] = scheduling.queue.as_deref().unwrap_or("default").into();
            spec["priorityClassName"] = json!(scheduling.priority_class);
        } else {
            spec["scheduleTimeoutSeconds"] = json!(scheduling.timeout_seconds);
        }
        without_nulls(spec)
    }
}
