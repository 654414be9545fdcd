//! A job's pods, and the state of their containers.

use futures::future::try_join_all;
use k8s_openapi::api::core::v1::{ContainerStatus, Pod};
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use slipway_client::Job;
use slipway_kinds::{Kind, ReplicaId, external};
use slipway_messages::cause::replica_name;
use slipway_resources::json::Lenient;
use slipway_resources::kinds::annotation;

use crate::connection::Cluster;
use crate::target::LiveJob;

pub fn api(cluster: &Cluster, job: &LiveJob) -> Api<Lenient<Pod>> {
    Api::namespaced(cluster.client.clone(), &job.object.namespace().unwrap_or_default())
}

pub fn selector(job: &LiveJob) -> String {
    job.kind.pod_selector(&job.object.name_any())
}

/// The selector also matches the pods of an earlier job of the same name.
pub fn belongs_to(pod: &Pod, job: &LiveJob) -> bool {
    if job.kind == Kind::Workload {
        let Job { name, uid, .. } = job.details().job;
        return external::pod_names(&job.object).contains(&pod.name_any())
            || job.kind.owns_pod(&name, &uid, pod);
    }
    job.kind.owns_pod(&job.object.name_any(), &job.object.uid().unwrap_or_default(), pod)
}

/// The job's pods, by role and index. Of external work, the oldest few.
pub async fn list(cluster: &Cluster, job: &LiveJob) -> anyhow::Result<Vec<Pod>> {
    if job.kind == Kind::Workload {
        let (api, names) = (api(cluster, job), external::pod_names(&job.object));
        let found = try_join_all(names.iter().map(|name| api.get_opt(name))).await;
        let found = found.map_err(|error| cluster.explain(error))?;
        return Ok(found.into_iter().flatten().map(|pod| pod.object).collect());
    }
    let listed = api(cluster, job).list(&ListParams::default().labels(&selector(job))).await;
    let listed = listed.map_err(|error| cluster.explain(error))?;
    let mut pods = Vec::from_iter(listed.into_iter().map(|pod| pod.object));
    pods.retain(|pod| belongs_to(pod, job));
    pods.sort_by_cached_key(|pod| job.kind.replica(pod));
    Ok(pods)
}

/// The pod's role, and its replica's name. A pod of external work goes by its own name.
pub fn replica(pod: &Pod, job: &LiveJob) -> Option<(String, String)> {
    if !belongs_to(pod, job) {
        return None;
    } else if job.kind == Kind::Workload {
        return Some((pod.name_any(), pod.name_any()));
    }
    let ReplicaId { role, index } = job.kind.replica(pod)?;
    let name = replica_name(&role, index);
    Some((role, name))
}

/// A message that lists the replicas, if the job has pods and `wanted` names none of them.
pub fn no_such_replica(pods: &[Pod], job: &LiveJob, wanted: &str) -> Option<String> {
    let replicas = Vec::from_iter(pods.iter().filter_map(|pod| replica(pod, job)));
    let some = Vec::from_iter(replicas.iter().take(10).map(|(_, name)| name.as_str())).join(", ");
    (!some.is_empty() && replicas.iter().all(|(role, name)| role != wanted && name != wanted))
        .then(|| format!("{job} has no pod for that replica; it has {some}"))
}

/// Fails with the names of the pod's containers, unless one has this name.
pub fn check_container(pod: &Pod, name: &str) -> anyhow::Result<()> {
    let specs = pod.spec.iter();
    let containers =
        specs.flat_map(|it| it.containers.iter().chain(it.init_containers.iter().flatten()));
    let names = Vec::from_iter(containers.map(|container| container.name.as_str()));
    let (pod, all) = (pod.name_any(), names.join(", "));
    anyhow::ensure!(names.contains(&name), "pod {pod} has no container {name}; it has {all}");
    Ok(())
}

pub fn main_container(pod: &Pod) -> &str {
    let first = || Some(&pod.spec.as_ref()?.containers.first()?.name);
    pod.annotations().get(annotation::MAIN_CONTAINER).or_else(first).map_or("", String::as_str)
}

pub fn container_status<'a>(pod: &'a Pod, name: &str) -> Option<&'a ContainerStatus> {
    let status = pod.status.as_ref()?;
    let all = status.container_statuses.iter().chain(&status.init_container_statuses);
    all.flatten().find(|container| container.name == name)
}

/// The pod's status as `kubectl get` shows it, such as `Running`, `ImagePullBackOff` or
/// `OOMKilled`.
pub fn state(pod: &Pod) -> String {
    if pod.metadata.deletion_timestamp.is_some() {
        return "Terminating".to_owned();
    }
    let of_container = || {
        let state = container_status(pod, main_container(pod))?.state.as_ref()?;
        let waiting = state.waiting.as_ref().and_then(|state| state.reason.clone());
        waiting.or_else(|| state.terminated.as_ref()?.reason.clone())
    };
    let status = pod.status.as_ref();
    let reason = status.and_then(|status| status.reason.clone()).or_else(of_container);
    reason.or_else(|| status?.phase.clone()).unwrap_or_default()
}
