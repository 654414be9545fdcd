//! A RayCluster's plan: a pure function of the cluster, what it owns, and the time.

mod cleanup;
mod phase;
mod status;
#[cfg(test)]
mod tests;
mod waiting;
mod workers;

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use slipway_resources::ray::{RayClusterStatus, check_cluster};

use crate::auth::Auth;
use crate::memory::Memory;
use crate::observe::{ChildKind, ChildView, ClusterView, PodView, first_unreadable, note};
use crate::pauses::Member;
use crate::plan::{Action, Children, Plan, suffix};
use crate::record::{self, State};
use crate::render::Cluster;
use crate::shape::Shape;

/// A pod that fails at once stays at least this long, so that its log can be read. So does a
/// worker that the autoscaler has drained, which it takes a moment to say.
const REPLACEMENT_DELAY: SignedDuration = SignedDuration::from_secs(10);
/// A head that outlasts its grace period by this much is taken to be on a lost node.
const LOST_AFTER: SignedDuration = SignedDuration::from_secs(60);
/// No group of workers has an empty name.
const HEADS: &str = "";

pub struct Observed<'a> {
    pub view: &'a ClusterView,
    pub pods: &'a [Arc<PodView>],
    pub children: &'a Children,
    /// Why the API server refused the last plan.
    pub refusal: Option<&'a str>,
    /// It is being deleted, and its keys in Redis are still in use.
    pub shares_storage: bool,
    pub domain: &'a str,
    pub now: Timestamp,
}

impl Observed<'_> {
    pub fn unreadable(&self) -> Option<Box<str>> {
        let children = self.children.iter().map(|(_, child)| &child.meta);
        first_unreadable(&self.view.object, self.pods.iter().map(|pod| &pod.meta).chain(children))
    }
}

struct Pass<'a> {
    seen: &'a Observed<'a>,
    cluster: Cluster<'a>,
    plan: Plan<RayClusterStatus>,
    memory: &'a mut Memory,
}

pub fn plan(seen: &Observed, memory: &mut Memory) -> Plan<RayClusterStatus> {
    let ClusterView { object, status, .. } = seen.view;
    let mut plan = Plan::keeping(status.clone());
    let cluster = Cluster::read(object);
    if cluster.as_ref().is_some_and(|cluster| cluster.spec.is_managed_elsewhere()) {
        return plan;
    }
    if object.meta.deleting {
        return cleanup::plan(seen);
    }
    let problems = check_cluster(&object.manifest());
    plan.status.slipway = seen.view.is_bare().then(|| {
        let mut record = seen.view.record_or_first();
        record.warnings = record::warnings(&problems);
        record
    });
    let Some(cluster) = cluster.filter(|_| !problems.has_errors()) else {
        status::refuse(&mut plan, seen, &problems.refusal());
        return plan;
    };
    memory.pauses.follow(&Vec::from_iter(seen.pods.iter().filter_map(|it| member(it))), seen.now);
    let mut pass = Pass { seen, cluster, plan, memory };
    // Once begun, a suspension runs to its end.
    let suspends = pass.cluster.spec.suspend == Some(true)
        || (status.holds(status::SUSPENDING) && !seen.pods.is_empty());
    if !suspends {
        pass.plan.keep_children(pass.cluster.children(), seen.children);
    }
    // Ahead of any pod, and of the first conditions, by whose absence a new cluster is known.
    if let Some(marks) = pass.missing_marks() {
        pass.plan.actions.push(Action::Mark(marks));
        if let Some(refusal) = seen.refusal {
            let phase = pass.plan.status.slipway.as_ref().map(|it| it.phase).unwrap_or_default();
            phase::enter(&mut pass.plan, seen, State::new(phase, "RequestRefused", refusal));
            status::hold(&mut pass.plan, seen, refusal);
        } else {
            // The next pass writes the first record, together with the conditions.
            pass.plan.status = status.clone();
        }
        return pass.plan;
    }
    pass.note_head();
    if suspends {
        pass.delete(pass.pods(), "the cluster is suspended");
        pass.memory.pauses = Default::default();
    } else {
        pass.keep_pods();
    }
    pass.write_status(suspends);
    pass.plan
}

impl<'a> Pass<'a> {
    fn pods(&self) -> impl Iterator<Item = &'a PodView> + use<'a> {
        self.seen.pods.iter().map(|pod| &**pod)
    }

    /// The metadata that the cluster needs before it gets a pod, and lacks.
    fn missing_marks(&self) -> Option<Value> {
        let (object, mut marks) = (self.cluster.object, Value::Null);
        if object.annotation(note::AUTH).is_none() {
            let auth = self.present_auth().to_string();
            marks["annotations"] = json!({note::FORMAT: note::PRESENT_FORMAT, note::AUTH: auth});
        }
        if cleanup::is_wanted(&self.cluster) && !object.has_finalizer(cleanup::FINALIZER) {
            let present = object.finalizers.iter().map(String::as_str);
            marks["finalizers"] = present.chain([cleanup::FINALIZER]).collect();
            marks["resourceVersion"] = object.meta.version.to_string().into();
        }
        Some(marks).filter(Value::is_object)
    }

    /// A cluster that has run goes on as it began, whoever made it.
    fn present_auth(&self) -> Auth {
        let status = &self.seen.view.status;
        let has_run = !status.conditions.is_empty() || !status.endpoints.is_empty();
        match self.head().or(self.pods().next()) {
            Some(pod) => pod.auth.clone(),
            None if has_run => self.cluster.former_auth(),
            None => Auth::Default,
        }
    }

    fn note_head(&mut self) {
        let noted = self.cluster.object.annotation(note::HEAD);
        if let Some(head) = self.head().filter(|head| noted != Some(&head.meta.name)) {
            let notes = json!({note::HEAD: head.meta.name});
            self.plan.actions.push(Action::Mark(json!({"annotations": notes})));
        }
    }

    fn keep_pods(&mut self) {
        for pod in self.pods().filter(|pod| pod.is_mislabelled) {
            let (metadata, pod) = (json!({"labels": pod.own_labels()}), pod.meta.clone());
            self.plan.actions.push(Action::MarkPod { pod, metadata, event: None });
        }
        if self.recreates() {
            let spec = &self.cluster.object.spec;
            let is_outdated =
                |pod: &PodView| pod.shape.as_ref().is_some_and(|shape| !shape.fits(spec));
            if self.pods().any(|pod| pod.is_head && !pod.meta.deleting && is_outdated(pod)) {
                return self.delete(self.pods(), "the cluster's spec has changed");
            }
            let head = self.pods().find(|pod| pod.is_head && pod.is_live());
            if let Some(head) = head.filter(|head| head.shape.as_ref() != Some(&Shape::of(spec))) {
                let metadata = json!({"annotations": {note::SHAPE: Shape::of(spec).to_string()}});
                self.plan.actions.push(Action::MarkPod {
                    pod: head.meta.clone(),
                    metadata,
                    event: None,
                });
            }
        }
        self.keep_head();
        self.keep_workers();
    }

    fn recreates(&self) -> bool {
        let strategy = self.cluster.spec.upgrade_strategy.as_ref();
        strategy.is_some_and(|strategy| strategy.type_.as_deref() == Some("Recreate"))
    }

    /// A head that is still terminating counts: two must never share one Redis.
    fn keep_head(&mut self) {
        let Some(head) = self.head() else {
            if self.memory.pauses.held_back(HEADS, self.seen.now) > 0 {
                return;
            }
            self.plan.actions.extend(self.cluster.own_secret().map(Action::ProvideToken));
            let mut pod = self.cluster.head_pod(self.seen.domain);
            // Every try at this head has the same name, so Kubernetes refuses a second.
            let cluster = self.cluster.object;
            let ending = suffix(&json!([cluster.meta.uid, cluster.annotation(note::HEAD)]));
            let stem = pod["metadata"]["generateName"].as_str().unwrap_or_default();
            pod["metadata"]["name"] = format!("{stem}{ending}").into();
            pod["metadata"]["annotations"][note::SHAPE] =
                Shape::of(&self.cluster.object.spec).to_string().into();
            return self.plan.actions.push(Action::CreatePods(vec![pod]));
        };
        let others = self.pods().filter(|pod| pod.is_head && pod.meta.uid != head.meta.uid);
        self.delete(others, "the cluster has another head");
        if self.is_spent(head) {
            self.replace([head], &why_ended(head));
        }
        let stop_by = head.stop_by.filter(|_| !self.cluster.is_fault_tolerant());
        if stop_by.is_some_and(|time| self.plan.has_passed(time, LOST_AFTER, self.seen.now)) {
            self.plan.actions.push(Action::AbandonPod(head.meta.clone()));
        }
    }

    fn head(&self) -> Option<&'a PodView> {
        head_among(self.seen.pods)
    }

    fn head_service(&self) -> Option<&'a ChildView> {
        let name = self.cluster.head_service_name();
        let services = self.seen.children.iter().filter(|(kind, _)| *kind == ChildKind::Service);
        services.map(|(_, view)| &**view).find(|view| view.meta.name == name)
    }

    /// Whether Ray has ended in the pod, and it is time to replace it.
    fn is_spent(&mut self, pod: &PodView) -> bool {
        let Some(ended) = pod.ended.filter(|_| !pod.meta.deleting) else { return false };
        let since =
            if self.cluster.spec.autoscales() && !pod.is_head { ended } else { pod.created };
        self.plan.has_passed(since.min(self.seen.now), REPLACEMENT_DELAY, self.seen.now)
            && !self.memory.pauses.holds_back(&pod.meta.uid, self.seen.now)
    }

    /// Deletes pods that are no longer wanted.
    fn delete<'p>(&mut self, pods: impl IntoIterator<Item = &'p PodView>, why: &str) {
        let pods = Vec::from_iter(pods);
        pods.iter().for_each(|pod| self.memory.pauses.forget(&pod.meta.uid));
        self.replace(pods, why);
    }

    /// Deletes pods that have died, which counts toward the pause before their successors.
    fn replace<'p>(&mut self, pods: impl IntoIterator<Item = &'p PodView>, why: &str) {
        let pods = pods.into_iter().filter(|pod| !pod.meta.deleting);
        let pods = Vec::from_iter(pods.map(|pod| pod.meta.clone()));
        if !pods.is_empty() {
            self.plan.actions.push(Action::DeletePods { pods, why: why.to_owned() });
        }
    }
}

/// The head that counts, should there be two.
pub fn head_among(pods: &[Arc<PodView>]) -> Option<&PodView> {
    let heads = pods.iter().filter(|pod| pod.is_head);
    heads.min_by_key(|pod| (!pod.is_live(), !pod.ready, pod.created)).map(|pod| &**pod)
}

/// A replica's first host stands for it.
fn member(pod: &PodView) -> Option<Member<'_>> {
    (!pod.meta.deleting && pod.host.unwrap_or(0) == 0).then(|| Member {
        uid: &pod.meta.uid,
        name: &pod.meta.name,
        group: if pod.is_head { HEADS } else { &pod.group },
        created: pod.created,
        has_ended: pod.ended.is_some(),
        trouble: pod.trouble.as_deref(),
    })
}

fn why_ended(pod: &PodView) -> String {
    pod.trouble.clone().unwrap_or_else(|| format!("Ray has ended in {}", pod.meta.name))
}
