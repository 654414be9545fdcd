//! Chooses a service's active and pending clusters, updates them, and moves the traffic.

use std::mem::take;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use slipway_resources::ray::{RayServiceSpec, check_cluster, label};
use slipway_resources::time::Saturating;

use super::{OwnedCluster, ServicePlanner};
use crate::observe::own_annotation::{
    ACCEPTED, CONFIG, FALLBACK, IN_PLACE_HASH, RETIRED, SPEC_HASH,
};
use crate::plan::{Action, Patch, child_actions, suffix};
use crate::render::{self, ParsedCluster};
use crate::spec_hash::{self, SpecHash};

const DELETION_DELAY_SECONDS: i32 = 60;
/// Added to the deletion delay. New connections reach the old cluster until each node's kube-proxy
/// has seen the new selector.
const SWITCH_SECONDS: i64 = 2;

impl<'a> ServicePlanner<'a> {
    /// Reads the active and pending clusters from the status. A pending cluster becomes the active
    /// one once the serve Service selects it.
    pub(super) fn find_clusters(&mut self) {
        let status = &self.observed.view.status;
        self.active = self.cluster(&status.active_service_status.ray_cluster_name);
        self.pending_name.clone_from(&status.pending_service_status.ray_cluster_name);
        let services = self.observed.children.iter().filter(|(_, view)| view.is_serve_service);
        let selected = services.filter_map(|(_, view)| self.cluster(view.selected_cluster()?));
        for cluster in Vec::from_iter(selected) {
            if cluster.name() == self.pending_name {
                self.active = Some(cluster);
                self.pending_name.clear();
            }
            self.active.get_or_insert(cluster);
        }
    }

    /// Annotates the clusters that KubeRay created. Returns whether there were any.
    pub(super) fn adopt(&mut self) -> bool {
        let is_unchanged = self.observed.view.status.observed_generation == self.service.generation;
        let newest = self.pending().or(self.active.filter(|_| self.pending_name.is_empty()));
        let clusters = self.active.into_iter().chain(self.pending());
        for cluster in clusters.filter(|it| spec_hash_of(it).is_none()) {
            // If KubeRay observed this generation and kept the cluster, the cluster is up to date
            // even where its stored spec differs.
            let is_current = is_unchanged && newest.is_some_and(|it| it.name() == cluster.name());
            let spec_hash =
                SpecHash::of(if is_current { self.desired_spec() } else { &cluster.object().spec });
            // KubeRay ignored edits to replica counts. They are recorded as applied, because
            // applying them at adoption could delete pods.
            let annotations = json!({
                SPEC_HASH: spec_hash.to_string(),
                IN_PLACE_HASH: spec_hash::in_place_hash(self.desired_spec()),
            });
            let message = format!("Adopted {}", cluster.name());
            self.patch(cluster.annotate(annotations).with_event("AdoptedRayCluster", message));
        }
        !self.plan.actions.is_empty()
    }

    /// Chooses a name for a pending cluster, if one is needed. Returns the name of a pending
    /// cluster that is no longer needed.
    pub(super) fn choose_clusters(&mut self, spec: &RayServiceSpec) -> Option<String> {
        let keeps_active =
            self.active.is_some_and(|active| self.matches(active) || !spec.upgrades());
        if self.active.is_some_and(|active| !self.matches(active)) && keeps_active {
            let warning = "spec.rayClusterConfig: its changes have no effect while upgradeStrategy.type is None";
            self.record.warnings.push(warning.into());
        }
        let is_outdated = self.pending().is_some_and(|pending| !self.matches(pending));
        let abandoned = (keeps_active || is_outdated).then(|| take(&mut self.pending_name));
        // The pods of a deleted cluster still take the room that the grant has under its name.
        let mut left = self.observed.leftovers.iter().filter(|pod| !pod.is_terminal);
        let is_taken = left.any(|pod| pod.cluster.name == self.pending_name);
        if !keeps_active && (self.pending_name.is_empty() || is_taken) {
            let seed = json!([self.service.meta.uid, self.service.meta.version]);
            self.pending_name = format!("{}-{}", self.service.key.name, suffix(&seed));
        }
        abandoned
    }

    /// Creates or updates the pending cluster. The active one is updated only if none is pending.
    pub(super) fn sync_clusters(&mut self, spec: &RayServiceSpec) {
        let target = if self.pending_name.is_empty() { self.active } else { self.pending() };
        if let Some(cluster) = target {
            self.update(cluster, spec);
        } else if let Some(backoff) = self.backoffs.next(self.observed.now) {
            self.plan.requeue_at(backoff.until);
        } else if self.has_room_for_pending
            && self.observed.clusters.iter().all(|cluster| cluster.name() != self.pending_name)
        {
            let cluster = render::cluster_of(self.service, &self.pending_name);
            self.plan.actions.push(Action::CreateCluster(cluster));
        }
        if let Some(active) = self.active.filter(|it| it.object().annotation(RETIRED).is_some()) {
            self.patch(active.annotate(json!({RETIRED: null})));
        }
    }

    /// Applies the changes that need no new cluster: in-place fields, new groups and the Serve config.
    fn update(&mut self, cluster: &OwnedCluster, spec: &RayServiceSpec) {
        let object = cluster.object();
        let desired_spec = self.desired_spec();
        let matches = self.matches(cluster);
        let in_place_hash = spec_hash::in_place_hash(desired_spec);
        let has_new_groups = matches && spec_hash_of(cluster) != Some(SpecHash::of(desired_spec));
        if has_new_groups || object.annotation(IN_PLACE_HASH) != Some(&in_place_hash) {
            let mut annotations = json!({IN_PLACE_HASH: in_place_hash});
            if has_new_groups {
                annotations[SPEC_HASH] = SpecHash::of(desired_spec).to_string().into();
            }
            let mut patch = cluster.annotate(annotations);
            patch.body["spec"] = spec_hash::update_in_place(&object.spec, desired_spec, matches);
            // The spec is derived from the live one, so it applies only if that is unchanged.
            patch.body["metadata"]["resourceVersion"] = object.meta.version.to_string().into();
            let message = format!("Updated {}", cluster.name());
            self.patch(patch.with_event("UpdatedRayCluster", message));
        }
        let present = object.annotation(CONFIG);
        if present != spec.serve_config_v2.as_deref() {
            let mut annotations = json!({CONFIG: spec.serve_config_v2, ACCEPTED: null});
            if object.annotation(ACCEPTED) == Some(&cluster.config_id()) {
                annotations[FALLBACK] = present.into();
            }
            self.patch(cluster.annotate(annotations));
        }
    }

    /// Puts a head behind the serve Service only while its Serve proxy is healthy.
    pub(super) fn label_heads(&mut self) {
        let is_excluded = self.service.spec["excludeHeadPodFromServeSvc"] == true;
        for cluster in self.active.into_iter().chain(self.pending()) {
            let Some(head) = cluster.head().filter(|head| head.is_live()) else { continue };
            let is_healthy = cluster.observation().and_then(|observation| observation.head_serves);
            let serves = !is_excluded && head.ready && is_healthy.unwrap_or(head.serves);
            if serves != head.serves {
                let message = format!("Set {} to {serves} on {}", label::SERVE, head.meta.name);
                let labels = json!({"labels": {label::SERVE: serves.to_string()}});
                let patch = Patch::metadata(&head.meta, labels);
                let patch = patch.with_event("UpdatedHeadPodServeLabel", message);
                self.plan.actions.push(Action::PatchPod(patch));
            }
        }
    }

    /// Points the Services at the pending cluster once it can serve, and otherwise at the active one.
    pub(super) fn sync_services(&mut self) {
        let ready = self.pending().filter(|pending| self.blocker(pending).is_none());
        let cluster = ready.or(self.active).map(OwnedCluster::object);
        // A user may have edited the cluster, and only a valid spec can be rendered.
        let cluster = cluster.filter(|it| !check_cluster(&it.manifest()).has_errors());
        if let Some(cluster) = cluster.and_then(ParsedCluster::read) {
            let services = cluster.stable_services(self.service);
            self.plan.actions.extend(child_actions(&services, self.observed.children));
        }
    }

    /// Deletes the clusters that are neither active nor pending. One that had traffic is kept for
    /// the deletion delay, so that requests in flight can finish.
    pub(super) fn retire_others(&mut self, spec: &RayServiceSpec, abandoned: Option<&str>) {
        let seconds = spec.ray_cluster_deletion_delay_seconds.unwrap_or(DELETION_DELAY_SECONDS);
        let delay = SignedDuration::from_secs(SWITCH_SECONDS + i64::from(seconds));
        let now = self.observed.now;
        for cluster in self.live_clusters() {
            let is_active = self.active.is_some_and(|it| it.name() == cluster.name());
            if is_active || cluster.name() == self.pending_name {
                continue;
            }
            let retired =
                cluster.object().annotation(RETIRED).and_then(|it| it.parse::<Timestamp>().ok());
            let delete_at = retired.map(|since| since.min(now).plus(delay));
            if delete_at.is_some_and(|time| time <= now) || abandoned == Some(cluster.name()) {
                // Ray drains a node for 30 s. When all nodes drain at once, their proxies keep
                // callers' connections open, and requests on those hang and then fail.
                let pods = cluster.pods.iter().filter(|pod| !pod.has_own_shutdown);
                self.plan.actions.push(Action::DeleteCluster {
                    cluster: cluster.object().meta.clone(),
                    skip_drain: pods.map(|pod| pod.meta.clone()).collect(),
                });
            } else if let Some(time) = delete_at {
                self.plan.requeue_at(time);
            } else {
                self.patch(cluster.annotate(json!({RETIRED: now})));
            }
        }
    }

    fn desired_spec(&self) -> &'a Value {
        &self.service.spec["rayClusterConfig"]
    }

    fn matches(&self, cluster: &OwnedCluster) -> bool {
        spec_hash_of(cluster).is_some_and(|spec_hash| spec_hash.matches(self.desired_spec()))
    }

    fn patch(&mut self, patch: Patch) {
        self.plan.actions.push(Action::PatchCluster(patch));
    }
}

fn spec_hash_of(cluster: &OwnedCluster) -> Option<SpecHash> {
    SpecHash::parse(cluster.object().annotation(SPEC_HASH)?)
}
