//! A RayService's plan: a pure function of the service, its clusters, what Ray last said of them,
//! and the time.

mod clusters;
mod health;
mod status;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use jiff::Timestamp;
use serde::Deserialize;
use slipway_resources::lifecycle::Phase;
use slipway_resources::ray::{self, RayServiceSpec, RayServiceStatus, ServiceRecord, annotation};

use crate::cluster::head_among;
use crate::dashboard::{Sighting, config_id};
use crate::observe::{ClusterView, Object, PodView, ServiceView, first_unreadable, note};
use crate::pauses::{Member, Pauses};
use crate::plan::{Action, Children, Plan};
use crate::record::{self, State};

/// We do not add it, but KubeRay did, and is no longer there to take it off.
const KUBERAY_FINALIZER: &str = "ray.io/rayservice-finalizer";
const TIMED_OUT: &str = "InitializingTimeout";

pub struct Observed<'a> {
    pub view: &'a ServiceView,
    pub clusters: &'a [Site],
    pub children: &'a Children,
    /// Why the API server refused the last plan.
    pub refusal: Option<&'a str>,
    pub now: Timestamp,
}

impl Observed<'_> {
    pub fn unreadable(&self) -> Option<Box<str>> {
        let sites = self.clusters.iter().filter(|site| !site.object().meta.deleting);
        let pods = sites.clone().flat_map(|site| &site.pods).map(|pod| &pod.meta);
        let children = self.children.iter().map(|(_, child)| &child.meta);
        let owned = sites.map(|site| &site.object().meta).chain(pods).chain(children);
        first_unreadable(&self.view.object, owned)
    }
}

/// One of a service's clusters.
pub struct Site {
    pub view: Arc<ClusterView>,
    pub pods: Vec<Arc<PodView>>,
    pub sighting: Option<Arc<Sighting>>,
}

struct Pass<'a> {
    seen: &'a Observed<'a>,
    service: &'a Object,
    plan: Plan<RayServiceStatus>,
    record: ServiceRecord,
    active: Option<&'a Site>,
    /// The pending cluster is named in the status before it is made.
    pending_name: String,
    pauses: &'a Pauses,
}

pub fn plan(seen: &Observed, pauses: &mut Pauses) -> Plan<RayServiceStatus> {
    let ServiceView { object: service, status, .. } = seen.view;
    let mut plan = Plan::keeping(status.clone());
    let spec = RayServiceSpec::deserialize(&service.spec).ok();
    if spec.as_ref().is_some_and(RayServiceSpec::is_managed_elsewhere) {
        return plan;
    }
    if service.meta.deleting {
        // Kubernetes deletes what the service owns, unless it was told to leave it.
        plan.release(service, KUBERAY_FINALIZER, None);
        return plan;
    }
    let problems = ray::check_service(&service.manifest());
    let mut record = seen.view.record_or_first();
    record.warnings = record::warnings(&problems);

    pauses.follow(&Vec::from_iter(seen.clusters.iter().filter_map(Site::member)), seen.now);
    let pending_name = String::new();
    let mut pass = Pass { seen, service, plan, record, active: None, pending_name, pauses };
    let state = if let Some(state) = pass.stop() {
        state
    } else {
        pass.find_clusters();
        match spec.filter(|_| !problems.has_errors()) {
            Some(_) if pass.adopt() => return pass.plan,
            Some(spec) => pass.pursue(&spec),
            // What runs goes on running, with the config that it has.
            None => {
                pass.label_heads();
                let phase = if pass.active.is_some() { Phase::Degraded } else { Phase::Failed };
                State::new(phase, "ValidationFailed", problems.refusal())
            }
        }
    };
    pass.write_status(state);
    let plan = pass.plan;
    for action in &plan.actions {
        if let Action::DeleteCluster { cluster, .. } = action {
            pauses.forget(&cluster.uid);
        }
    }
    plan
}

impl<'a> Pass<'a> {
    fn pursue(&mut self, spec: &RayServiceSpec) -> State {
        let abandoned = self.choose_clusters(spec);
        if self.active.is_none() && self.has_timed_out() {
            self.pending_name.clear();
            self.delete_everything();
            return timed_out();
        }
        self.keep_clusters(spec);
        self.label_heads();
        self.aim_services();
        self.retire_others(spec, &abandoned);
        self.state()
    }

    /// Takes everything down, if the service is not to run.
    fn stop(&mut self) -> Option<State> {
        let status = &self.seen.view.status;
        let is_empty = self.seen.clusters.is_empty() && self.seen.children.is_empty();
        // Once begun, a suspension runs to its end.
        let suspends =
            self.service.spec["suspend"] == true || (status.holds("Suspending") && !is_empty);
        let state = if status.condition("Ready").is_some_and(|ready| ready.reason == TIMED_OUT) {
            timed_out()
        } else if suspends && is_empty {
            State::new(Phase::Suspended, "SuspendComplete", "")
        } else if suspends {
            let clusters = self.seen.clusters.iter().map(|site| &site.object().meta);
            let mut left = clusters.chain(self.seen.children.iter().map(|(_, view)| &view.meta));
            let message = match left.find(|meta| meta.deleting) {
                Some(meta) => format!("Waiting for {} to be deleted.", meta.name),
                None => "Deleting the clusters and Services.".to_owned(),
            };
            State::new(Phase::Suspended, "SuspendInProgress", message)
        } else {
            return None;
        };
        self.delete_everything();
        Some(state)
    }

    fn has_timed_out(&mut self) -> bool {
        let limit = self.service.annotation(annotation::INITIALIZING_TIMEOUT);
        let limit = limit.and_then(ray::initializing_timeout).zip(self.record.starting_since);
        let deadline = limit.and_then(|(limit, since)| since.checked_add(limit).ok());
        deadline.is_some_and(|deadline| self.plan.has_come(deadline, self.seen.now))
    }

    fn delete_everything(&mut self) {
        let clusters = self.live_clusters().map(|site| site.object().meta.clone());
        let delete = |cluster| Action::DeleteCluster { cluster, cut_short: Vec::new() };
        self.plan.actions.extend(clusters.map(delete));
        let children = self.seen.children.iter().filter(|(_, view)| !view.meta.deleting);
        self.plan
            .actions
            .extend(children.map(|(kind, view)| Action::Delete(*kind, view.meta.clone())));
    }

    fn live_clusters(&self) -> impl Iterator<Item = &'a Site> + use<'a> {
        self.seen.clusters.iter().filter(|site| !site.object().meta.deleting)
    }

    fn cluster(&self, name: &str) -> Option<&'a Site> {
        self.live_clusters().find(|site| site.name() == name)
    }

    fn pending(&self) -> Option<&'a Site> {
        self.cluster(&self.pending_name)
    }

    fn wanted_config(&self) -> &'a str {
        self.service.spec["serveConfigV2"].as_str().unwrap_or_default()
    }
}

fn timed_out() -> State {
    let message = format!(
        "It did not serve within its {}. Create it again.",
        annotation::INITIALIZING_TIMEOUT
    );
    State::new(Phase::Failed, TIMED_OUT, message)
}

impl Site {
    fn object(&self) -> &Object {
        &self.view.object
    }

    fn name(&self) -> &str {
        &self.view.object.key.name
    }

    fn member(&self) -> Option<Member<'_>> {
        let Object { meta, created, .. } = self.object();
        let (uid, name, created) = (&meta.uid, &meta.name, *created);
        let member = Member { uid, name, group: "", created, has_ended: false, trouble: None };
        (!meta.deleting).then_some(member)
    }

    fn head(&self) -> Option<&PodView> {
        head_among(&self.pods)
    }

    fn endpoints(&self) -> usize {
        self.pods.iter().filter(|pod| pod.is_endpoint()).count()
    }

    /// Empty for an adopted cluster that is on its way out, and is sent nothing.
    fn config_id(&self) -> String {
        self.object().annotation(note::CONFIG).map(config_id).unwrap_or_default()
    }

    /// What Ray last said, if the present head said it.
    fn sighting(&self) -> Option<&Sighting> {
        let head = self.head().filter(|head| head.is_ready())?;
        self.sighting.as_deref().filter(|sighting| sighting.head_uid == head.meta.uid)
    }
}
